"""The binding of libepti-survey.so: KVM's guest checks, built for user space.

The structures and constants are those of kvm/survey/survey.h.
"""

import ctypes
import os
from collections.abc import Callable
from enum import IntEnum

from ..core.errors import EptiError
from ..core.model import Finding, HostBits, MeltdownMode, Reason, State
from .model import HAZARDS

DEFAULT_PATH = "/usr/lib/epti/libepti-survey.so"
PATH_VARIABLE = "EPTI_SURVEY_LIBRARY"
INTERFACE_VERSION = 1
PAGE_SIZE = 4096

# Returns the content of a guest frame, or None if the frame is not RAM.
type PageReader = Callable[[int], bytes | None]

READ_PAGE_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_uint64, ctypes.c_void_p)


class SampleResult(IntEnum):
    PREDICTED = 0
    NO_OS = 1
    UNMAPPED = 2
    NEEDS_PROCESS = 3
    NO_SYSCALL_HANDLER = 4


class Registers(ctypes.Structure):
    """One sample of a vCPU."""

    _fields_ = tuple(
        (name, ctypes.c_uint64)
        for name in (
            *("cr0", "cr3", "cr4", "efer", "cpl", "smm", "is_64bit_code"),
            *("idt_base", "idt_limit", "gdt_base", "gdt_limit"),
            *("ldt_selector", "ldt_base", "ldt_limit", "ldt_flags", "tss_selector", "tss_base"),
        )
    )


class _Finding(ctypes.Structure):
    _fields_ = (("state", ctypes.c_uint32), ("reason", ctypes.c_uint32))


class SurveyLibrary:
    """The loaded library. Any number of threads may use it at once."""

    def __init__(self) -> None:
        self._path = os.environ.get(PATH_VARIABLE) or DEFAULT_PATH
        try:
            library = ctypes.CDLL(os.path.abspath(self._path))
            version = library.epti_survey_get_version()
        except (OSError, AttributeError) as error:
            raise EptiError(
                f"cannot load the survey library: {error}\nInstall the package epti-survey, or set"
                f" {PATH_VARIABLE} to the output of `make survey-library`."
            ) from error
        if version != INTERFACE_VERSION:
            raise EptiError(
                f"{self._path} has interface version {version}, but epti requires"
                f" {INTERFACE_VERSION}; install both from the same release"
            )
        self._predict = library.epti_survey_predict
        self._predict.argtypes = (
            ctypes.c_uint32,
            ctypes.c_uint32,
            ctypes.POINTER(Registers),
            READ_PAGE_FUNCTION,
            ctypes.POINTER(_Finding),
        )

    def predict_findings(
        self,
        host_features: HostBits,
        mode: MeltdownMode,
        registers: Registers | None = None,
        read_page: PageReader = lambda _gfn: None,
    ) -> tuple[SampleResult, dict[str, Finding]]:
        """Return the result of one sample, and KVM's finding for each hazard.

        A finding that is undetermined has the state UNKNOWN. Without `registers`, that is each
        finding that depends on the guest. An exception of `read_page` is raised.
        """
        read_errors: list[BaseException] = []

        def copy_page(gfn: int, buffer_address: int) -> bool:
            # An exception cannot propagate through the library, so fail all remaining reads.
            try:
                page = None if read_errors else read_page(gfn)
            except BaseException as error:
                read_errors.append(error)
                return False
            if page is None or len(page) != PAGE_SIZE:
                return False
            ctypes.memmove(buffer_address, page, PAGE_SIZE)
            return True

        findings = (_Finding * len(HAZARDS))()
        mode_number = list(MeltdownMode).index(mode)
        result = self._predict(
            host_features, mode_number, registers, READ_PAGE_FUNCTION(copy_page), findings
        )
        if read_errors:
            raise read_errors[0]
        if result < 0:
            raise OSError(-result, os.strerror(-result), self._path)
        return SampleResult(result), dict(
            zip(HAZARDS, map(self._parse_finding, findings), strict=True)
        )

    def _parse_finding(self, finding: _Finding) -> Finding:
        state, reason = State.from_number(finding.state), Reason.from_number(finding.reason)
        if state is None or reason is None:
            raise EptiError(
                f"{self._path} reports state {finding.state} with reason {finding.reason}, which"
                " this epti does not know; install both from the same release"
            )
        return Finding(state, reason)
