from logitree_nodes import Node, Request, Tensors, triton_model


class Contrast(Node):
    """How many bits a byte the tuned model saves on a text. The tokenizers may differ."""

    def infer(self, request: Request) -> Tensors:
        base, tuned = (
            self.setup.call(self.setup.parameters[name], request.inputs, ["bits_per_byte"])
            for name in ("base_model", "tuned_model")
        )
        return {"bits_saved": base["bits_per_byte"] - tuned["bits_per_byte"]}


TritonPythonModel = triton_model(Contrast)
