"""Many callers at two replicas behind HAProxy, whose model is swapped, and one of which is killed.

Their calls are good, bad, oversized and abandoned, on both protocols. The model is tiny and
random, so that minutes hold many calls, and its cache overflows.
"""
