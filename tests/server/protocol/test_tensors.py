import json
import random

import numpy as np
import pytest
import tritonclient.http
from tritonclient.utils import np_to_triton_dtype

from logitree import InvalidRequestError, TooLargeError
from logitree_server.host.datatypes import DTYPES
from logitree_server.protocol import rest_messages
from logitree_server.settings import Limits


def encoded(array, binary):
    tensor = tritonclient.http.InferInput("x", array.shape, np_to_triton_dtype(array.dtype))
    tensor.set_data_from_numpy(array, binary_data=binary)
    body, length = tritonclient.http.InferenceServerClient.generate_request_body([tensor])
    return body, length and str(length)


@pytest.mark.parametrize("datatype", DTYPES)
def test_what_tritonclient_writes_is_read_back(datatype):
    draw = np.random.default_rng(0)
    for shape in [(1,), (2, 3), (2, 1, 4), (3, 0)]:
        array = draw.integers(0, 100, shape).astype(DTYPES[datatype])
        if datatype == "BYTES":
            array.flat = [("é\0" * (length % 4)).encode() for length in array.flat]
        for binary in (True, False) if datatype != "FP16" else (True,):
            ours = rest_messages.decode(*encoded(array, binary), Limits())[1]["x"]
            assert (ours.dtype, ours.tolist()) == (array.dtype, array.tolist())


@pytest.mark.parametrize(
    ("datatype", "shape", "data", "cause"),
    [
        ("INT64", [2], [1, 2.5], "element 1 is 2.5"),
        ("INT64", [1], [True], "element 0 is True"),
        ("INT8", [1], [128], "out of INT8's range"),
        ("UINT64", [1], [-1], "out of UINT64's range"),
        ("FP32", [1], [1e39], "out of FP32's range"),
        ("BOOL", [1], [1], "not BOOL"),
        ("BYTES", [1], [1], "not BYTES"),
        ("INT64", [2, 2], [[1, 2, 3], [4]], "nesting"),
        ("INT64", [2], [[1], [2]], r"element 0 is \[1\]"),
        ("INT64", [2**26], [1], "elements, not 1"),
        ("INT64", [0, 2**63], [], "too large"),
        ("INT64", [-1, -1], [1], "not a shape"),
        ("INT65", [1], [1], "unknown datatype"),
        ("INT64", [1], None, "either data or binary_data_size"),
    ],
)
def test_nothing_is_coerced(datatype, shape, data, cause):
    body = {"inputs": [{"name": "x", "datatype": datatype, "shape": shape, "data": data}]}
    with pytest.raises(InvalidRequestError, match=f"input 'x': .*{cause}"):
        rest_messages.decode(json.dumps(body).encode(), None, Limits())


@pytest.mark.parametrize("datatype", ["INT64", "FP32"])
def test_a_long_list_is_read_as_a_short_one(datatype):
    def read(data, shape=(3, 100_000)):
        body = {"inputs": [{"name": "x", "datatype": datatype, "shape": shape, "data": data}]}
        return rest_messages.decode(json.dumps(body).encode(), None, Limits())[1]["x"].tolist()

    a, b, c = rows = np.arange(300_000).reshape(3, -1).tolist()
    assert read(rows) == read([*a, *b, *c[:-1], 299_999.0]) == rows
    for data, cause in [
        ([a[1:], [0, *b], c], "nesting"),
        ([a, b], "elements, not 200000"),
        ([a, b, [*c[:-1], True]], "element 299999 is True"),
        ([a, b, [*c[:-1], "[1]"]], "element 299999"),
    ]:
        with pytest.raises(InvalidRequestError, match=cause):
            read(data)


def test_a_damaged_body_is_read_or_refused_and_never_crashes():
    draw, refused = random.Random(0), 0
    arrays = np.array([[b"ab", b""], [b"c", b"def"]], object), np.arange(6).reshape(2, 3)
    for _ in range(4000):
        body, length = encoded(draw.choice(arrays), draw.random() < 0.5)
        at = draw.randrange(len(body))
        patch = draw.choice([b"", b"9", b"-", b"[", b'"', b"\xff", b".5", b"e99", b"9" * 30])
        try:
            rest_messages.decode(
                body[:at] + patch + body[at + draw.randrange(3) :], length, Limits()
            )
        except (InvalidRequestError, TooLargeError):
            refused += 1
    assert 2000 < refused < 4000
