"""Running an ONNX file on ONNX Runtime."""

from pathlib import Path

import onnxruntime
import torch

from stagecast.errors import BackendError
from stagecast.runtime.backends.onnx_options import session_options
from stagecast.runtime.backends.runner import GraphRunner, Tensors
from stagecast.runtime.backends.signature import Profile, Signature

CUDA_PROVIDER = "CUDAExecutionProvider"
# On the CPU it ends the process where an fp16 product follows a Transpose, as after a GRU with `batch_first`.
CRASHING_OPTIMIZER = "MatmulTransposeFusion"


class OnnxRunner(GraphRunner):
    capturable = False

    def __init__(
        self, label: str, path: Path, signature: Signature, device: torch.device | str, profile: Profile | None = None
    ) -> None:
        super().__init__(label, signature, device, profile)
        on_gpu = self.device.type == "cuda"
        provider = (
            (CUDA_PROVIDER, {"device_id": self.device.index, "use_tf32": 0}) if on_gpu else "CPUExecutionProvider"
        )
        options = session_options(optimize=not signature.is_quantized)  # its optimizer changes Q/DQ results
        try:
            self._session = onnxruntime.InferenceSession(
                path, options, providers=[provider], enable_fallback=0, disabled_optimizers=[CRASHING_OPTIMIZER]
            )
        except Exception as error:  # its exceptions share no base class
            raise BackendError(f"{label}: ONNX Runtime cannot load {path} on {self.device}: {error}") from error
        # Without the provider it only logs a warning, and runs on the CPU.
        if on_gpu and CUDA_PROVIDER not in self._session.get_providers():
            raise BackendError(
                f"{label}: ONNX Runtime was asked for CUDA but has only {self._session.get_providers()}. "
                "Install onnxruntime-gpu with the CUDA and cuDNN that it needs, or ask for device cpu."
            )
        self.executed_by = f"ONNX Runtime {onnxruntime.__version__} on {self.device.type}"

    def execute(self, inputs: Tensors) -> Tensors:
        binding = self._session.io_binding()
        place = (self.device.type, self.device.index or 0)
        for name, tensor in inputs.items():
            binding.bind_input(name, *place, _ELEMENT_TYPES[tensor.dtype], list(tensor.shape), tensor.data_ptr())
        for name in self.signature.outputs:
            binding.bind_output(name, *place)
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()  # ONNX Runtime has a stream of its own
        try:
            self._session.run_with_iobinding(binding)
        except Exception as error:
            shapes = {name: list(tensor.shape) for name, tensor in inputs.items()}
            raise BackendError(f"{self.label}: ONNX Runtime failed on inputs {shapes}: {error}") from error
        return {
            name: torch.from_dlpack(value).to(getattr(torch, spec.dtype), copy=True)
            for (name, spec), value in zip(self.signature.outputs.items(), binding.get_outputs(), strict=True)
        }


# ONNX's numbers for its types; importing onnx for them would slow every `load`.
_ELEMENT_TYPES = {
    torch.float32: 1,
    torch.uint8: 2,
    torch.int8: 3,
    torch.int16: 5,
    torch.int32: 6,
    torch.int64: 7,
    torch.bool: 9,
    torch.float16: 10,
    torch.float64: 11,
    torch.bfloat16: 16,
}


def has_cuda_provider() -> bool:
    """The provider may be listed and still lack its libraries, which only a session shows."""
    if CUDA_PROVIDER not in onnxruntime.get_available_providers():
        return False
    import onnx.parser

    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 19]> g (float x) => (float y) {y = Relu(x)}')
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=[CUDA_PROVIDER])
    return CUDA_PROVIDER in session.get_providers()
