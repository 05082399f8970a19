"""Checks that torch can run on this machine's GPU. Ray also counts GPUs that torch cannot use."""

import warnings

import torch

_INSTALL_OLDER_BUILD = (
    "pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/cu126"
)


def get_gpu_error() -> str:
    """Return the cause and fix if torch cannot run on this process's GPU, else ''.

    This initialises CUDA, so call it in the training process or in a short-lived one.
    """
    build = f"torch {torch.__version__}"
    if not torch.backends.cuda.is_built():
        return f"{build} was built without CUDA. Install a CUDA build: see pytorch.org/get-started"
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")  # torch reports the cause only as a warning
        if not torch.cuda.is_available():
            reason = " ".join(str(warning.message) for warning in caught_warnings)
            if "too old" in reason:
                return (
                    f"the NVIDIA driver is too old for {build}, which is built for CUDA "
                    f"{torch.version.cuda}. Update the driver, or run: {_INSTALL_OLDER_BUILD}"
                )
            return (
                f"{build} finds no GPU{f' ({reason})' if reason else ''}. Check that nvidia-smi "
                "lists one, and that CUDA_VISIBLE_DEVICES does not hide it"
            )
        try:
            _run_test_matmul()
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            if "no kernel image" in cause or "ARCH_MISMATCH" in cause:
                return (
                    f"{build}, built for CUDA {torch.version.cuda}, has no code for the "
                    f"{torch.cuda.get_device_name()}. For a V100 or P100 run: {_INSTALL_OLDER_BUILD}; "
                    "for a card newer than torch, upgrade torch"
                )
            return (
                f"{build} cannot run on the GPU ({cause}). "
                "Check with nvidia-smi that it works and that no other program fills it"
            )
    return ""


def _run_test_matmul() -> None:
    matrix = torch.ones(8, 8, device="cuda")
    (matrix @ matrix).sum().item()
