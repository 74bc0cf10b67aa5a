"""A model in 16 bits, whose attention reads pages of keys and values through block tables.

Its graphs are stored with the standard body of each operator, so they run anywhere. As they are
loaded, `lowering` puts in their place the fused operators that prove right on the device.
"""
