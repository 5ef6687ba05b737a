import pytest

from monarch_slurm.rocm.specs import peak_flops

GENERIC = "AMD Radeon Graphics"


@pytest.mark.parametrize(
    ("name", "gfx", "units", "gib", "teraflops"),
    [
        ("AMD Instinct MI300X", "gfx942:sramecc+:xnack-", 304, 191.7, 1307.4),
        ("AMD Instinct MI300X VF", "gfx942", 38, 24, 1307.4 / 8),
        ("AMD Instinct MI250X/MI250", "gfx90a:sramecc+:xnack-", 110, 64, 191.5),
        ("AMD Instinct MI355X", "gfx950", 256, 288, 2500),
        (GENERIC, "gfx90a", 104, 64, 181),
        (GENERIC, "gfx942", 228, 128, 980.6),
        ("", "gfx942", 304, 256, 1307.4),
    ],
)
def test_a_device_or_partition_has_its_published_peak(name, gfx, units, gib, teraflops):
    assert peak_flops(name, gfx, units, int(gib * 2**30)) == pytest.approx(teraflops * 1e12, 1e-3)


@pytest.mark.parametrize(
    ("name", "gfx", "units", "gib"),
    [
        (GENERIC, "gfx950", 256, 288),  # MI350X or MI355X
        (GENERIC, "gfx942", 80, 192),  # MI308X
        (GENERIC, "gfx942", 304, 512),
        ("AMD Instinct MI399X", "gfx942", 304, 192),
        ("AMD Radeon RX 7900 XTX", "gfx1100", 96, 24),
        ("NVIDIA H100", "", 132, 80),
    ],
)
def test_an_unknown_or_ambiguous_device_has_no_peak(name, gfx, units, gib):
    assert peak_flops(name, gfx, units, gib * 2**30) is None
