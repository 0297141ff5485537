"""Markers and parameter sets that restrict test cases to --full."""

import os

import pytest
from eptilab.bochs import MODELS

OLD_KERNEL = os.environ.get("EPTI_OLD_KERNEL")


def build_full_param(*values, **options):
    return pytest.param(*values, marks=pytest.mark.full, **options)


def build_old_kernel_param(*values):
    """Return a parameter set for the pre-KPTI kernel at the path in EPTI_OLD_KERNEL."""
    skip_marker = pytest.mark.skipif(not OLD_KERNEL, reason="EPTI_OLD_KERNEL names no bzImage")
    param_id = "-".join(map(str, ("old", *values)))
    return pytest.param(OLD_KERNEL, *values, marks=[pytest.mark.full, skip_marker], id=param_id)


def parametrize_cpu_models(default_model):
    model_params = [
        model if model == default_model else build_full_param(model) for model in MODELS
    ]
    return pytest.mark.parametrize("host", model_params, indirect=True)


skylake_by_default = parametrize_cpu_models("skylake")
# Haswell has no MBEC, so EPTI must track each change to the kernel's code.
haswell_by_default = parametrize_cpu_models("haswell")
