"""Write an ONNX model as one file, with no local path in it, and with one tensor in memory at a time."""

from pathlib import Path
from typing import Any

import onnx
import onnx_ir

LARGEST_WEIGHTS = 2_000_000_000  # bytes; a protobuf message ends at 2 GiB
_GRAPH_TAG = bytes([onnx.ModelProto.GRAPH_FIELD_NUMBER << 3 | 2])  # 2: a length comes next, then the content
_LENGTH_BYTES = 5


def save_graph(model: onnx_ir.Model, path: Path) -> None:
    """`onnx.save` would hold three copies of the weights. This takes the weights out of `model`."""
    weights: list[Any] = list(model.graph.initializers.values())
    model.graph.initializers.clear()
    header = onnx_ir.to_proto(model)
    _drop_annotations(header)
    graph = header.graph.SerializeToString()
    header.ClearField("graph")

    with path.open("wb") as file:
        file.write(header.SerializeToString() + _GRAPH_TAG + bytes(_LENGTH_BYTES))
        start = file.tell()
        file.write(graph)
        for weight in weights:  # in protobuf, a repeated field may go on anywhere in its message
            part = onnx.GraphProto()
            onnx_ir.serde.serialize_tensor_into(part.initializer.add(), weight.const_value)
            part.initializer[0].name = weight.name
            file.write(part.SerializeToString())
        length = file.tell() - start
        file.seek(start - _LENGTH_BYTES)
        file.write(_padded_varint(length))


def _padded_varint(number: int) -> bytes:
    """Seven bits a byte, the lowest first. The top bit says that another byte follows."""
    return bytes(number >> 7 * index & 0x7F | 0x80 * (index < _LENGTH_BYTES - 1) for index in range(_LENGTH_BYTES))


def _drop_annotations(message: Any) -> None:
    """The exporter notes each node's stack trace, which names the user's folders."""
    for field, value in message.ListFields():
        if field.name in ("metadata_props", "doc_string"):
            message.ClearField(field.name)
        elif field.message_type is not None:
            for child in [value] if hasattr(value, "ListFields") else value:
                _drop_annotations(child)
