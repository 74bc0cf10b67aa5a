"""The back end that leaves a graph to ONNX Runtime: with the C kernels on a CPU, and else with
the operators' standard bodies. The other back ends use its sessions."""
