"""Opening the HTP backend for a chip."""

import ctypes as c
import struct
from pathlib import Path

from qnnconv.sdk.child.abi import Call, Failure, Library, custom_configs
from qnnconv.sdk.messages import HTP_BACKEND

API_MAJOR = 2
OLDEST_API_MINOR = 38
LOG_ERRORS, LOG_WARNINGS = 1, 2  # QnnLog_Level_t
DEVICE_OPTION_SOC = 0  # QnnHtpDevice_ConfigOption_t


class Backend:
    def __init__(self, path: str, verbose: bool) -> None:
        self.call = Library(path)
        major, minor = self.call.api_version
        if "QnnHtp" in Path(path).name and self.call.backend_id != HTP_BACKEND:
            raise Failure(f"{path} is QNN backend {self.call.backend_id}, not the HTP. Choose another SDK with --sdk")
        if major != API_MAJOR or minor < OLDEST_API_MINOR:
            raise Failure(
                f"{path} has QNN API {major}.{minor}, but qnnconv needs {API_MAJOR}.{OLDEST_API_MINOR} (SDK 2.49) "
                f"or a later {API_MAJOR}.x. Choose another SDK with --sdk"
            )
        # With no callback the SDK prints its log, which the parent collects.
        self.log = self.call.create(Call.LOG_CREATE, None, LOG_WARNINGS if verbose else LOG_ERRORS)
        self.handle = self.call.create(Call.BACKEND_CREATE, self.log, None)

    def build_id(self) -> str:
        text = c.c_char_p()
        self.call(Call.BACKEND_GET_BUILD_ID, c.byref(text))
        return (text.value or b"").decode()

    def device(self, soc_model: int) -> c.c_void_p:
        config = custom_configs(struct.pack("3I", DEVICE_OPTION_SOC, soc_model, soc_model))  # SDKs read either word
        try:
            return self.call.create(Call.DEVICE_CREATE, self.log, config)
        except Failure as failure:
            raise Failure(f"SDK {self.build_id()} does not know SoC model {soc_model}: {failure}") from None
