"""Opening the HTP backend for a chip."""

import ctypes as c
import struct
from pathlib import Path

from qnnconv.sdk.child import abi
from qnnconv.sdk.child.abi import Call, Failure, Library, custom_configs
from qnnconv.sdk.messages import HTP_BACKEND, IN_A_CONTAINER

API_MAJOR = 2
OLDEST_API_MINOR, OLDEST_SDK = 36, "2.47"  # the oldest that there is a wheel to test with
LOG_ERRORS, LOG_WARNINGS = 1, 2  # QnnLog_Level_t
DEVICE_OPTION_SOC = 0  # QnnHtpDevice_ConfigOption_t
DCVS_V3, PERFORMANCE_MODE, MAX_VOLTAGE_CORNER = 1, 0x10, 0xA0  # from QnnHtpPerfInfrastructure.h
SLEEP_LATENCY_MICROSECONDS = 40  # as in ONNX Runtime's burst profile


class Backend:
    def __init__(self, path: str, verbose: bool) -> None:
        self.call = Library(path)
        major, minor = self.call.api_version
        if "QnnHtp" in Path(path).name and self.call.backend_id != HTP_BACKEND:
            raise Failure(f"{path} is QNN backend {self.call.backend_id}, not the HTP. Choose another SDK with --sdk")
        if major != API_MAJOR or minor < OLDEST_API_MINOR:
            raise Failure(
                f"{path} has QNN API {major}.{minor}, but qnnconv needs {API_MAJOR}.{OLDEST_API_MINOR} "
                f"(SDK {OLDEST_SDK}) or a later {API_MAJOR}.x. Choose another SDK with --sdk"
            )
        # With no callback the SDK prints its log, which the parent collects.
        try:
            self.log = self.call.create(Call.LOG_CREATE, None, LOG_WARNINGS if verbose else LOG_ERRORS)
            self.handle = self.call.create(Call.BACKEND_CREATE, self.log, None)
        except Failure as failure:
            raise Failure(
                f"Qualcomm's SDK does not start on this machine ({failure}). Its arm64 builds need a Snapdragon. "
                f"Convert on x86-64, or {IN_A_CONTAINER}"
            ) from None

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

    def host_soc_model(self) -> int | None:
        """The chip that this machine's NPU is part of. None if the SDK finds none."""
        info = c.POINTER(abi.PlatformInfo)()
        if self.call.status(Call.DEVICE_GET_PLATFORM_INFO, self.log, c.byref(info)) or not info:
            return None
        devices = info[0].devices[: info[0].device_count]
        return next((device.extension[0].soc_model for device in devices if device.extension), None)

    def ask_for_burst(self) -> bool:
        """Vote for the highest clocks until this process ends. A device that refuses still runs, more slowly."""
        found, vote = c.POINTER(abi.PerfInfrastructure)(), abi.u32()
        if self.call.status(Call.DEVICE_GET_INFRASTRUCTURE, c.byref(found)) or not found:
            return False
        if found[0].create_power_config_id(0, 0, c.byref(vote)):  # for the first core of the first device
            return False
        # Each setting follows a flag that says whether it is given. The corners are the least, target and greatest.
        no_scaling = (True, False, PERFORMANCE_MODE)
        sleep = (True, SLEEP_LATENCY_MICROSECONDS, False, False)
        bus = core = (True, *[MAX_VOLTAGE_CORNER] * 3)
        config = (abi.u32 * 17)(DCVS_V3, vote.value, *no_scaling, *sleep, *bus, *core)
        return not found[0].set_power_config(vote, (abi.ptr * 2)(c.addressof(config)))
