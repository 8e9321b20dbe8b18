"""The figures of NVIDIA's SXM cards. All but the speed of NVLink are those that XLA lists."""

import dataclasses

# XLA's numbers for float16, float32 and bfloat16, and their products' speed beside bfloat16's.
_MATRIX_TYPES = {10: 1, 11: 0.5, 16: 1}
_MATRIX_UNITS = 4  # In each core.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Card:
    """A kind of GPU. Speeds are peaks, and sizes are in bytes.

    Attributes:
        kind: Its `device_kind`.
        matrix_width: The bfloat16 multiply-adds of one matrix unit in one cycle.
        nvlink: What it can send to the others in its host in a second.
    """

    kind: str
    generation: int
    cores: int
    clock_ghz: float
    matrix_clock_ghz: float
    matrix_width: int
    memory: int
    memory_speed: int
    cache: int
    nvlink: float
    nvlinks: int = 18
    float_units: int = 128
    shared_memory: int = 233472

    @property
    def flops(self) -> float:
        """Of its bfloat16 products, in a second."""
        return 2e9 * self.cores * _MATRIX_UNITS * self.matrix_width * self.matrix_clock_ghz

    def target_config(self) -> str:
        """Returns XLA's `GpuTargetConfigProto`, as text."""
        # Without these, XLA schedules as if products were 15 times slower than they are.
        rates = " ".join(
            f"rate_infos {{ key: {key} value {{ clock_rate_ghz: {self.matrix_clock_ghz} "
            f"units_per_core: {_MATRIX_UNITS} ops_per_clock: {int(self.matrix_width * share)} }} }}"
            for key, share in _MATRIX_TYPES.items()
        )
        features = "ACCELERATED_FEATURES" if self.generation >= 9 else "NONE"
        return f"""
            platform_name: "CUDA"
            device_description_str: "{self.kind}"
            dnn_version_info {{ major: 9 minor: 12 }}
            gpu_device_info {{
              cuda_compute_capability {{ major: {self.generation} feature_extension: {features} }}
              core_count: {self.cores}
              clock_rate_ghz: {self.clock_ghz}
              fpus_per_core: {self.float_units}
              matrix_unit_description {{ {rates} }}
              device_memory_size: {self.memory}
              memory_bandwidth: {self.memory_speed}
              l2_cache_size: {self.cache}
              device_interconnect_info {{ active_links: {self.nvlinks} }}
              shared_memory_per_core: {self.shared_memory}
              shared_memory_per_block_optin: {self.shared_memory - 1024}
              shared_memory_per_block: 49152
              registers_per_core_limit: 65536
              registers_per_block_limit: 65536
              threads_per_core_limit: 2048
              threads_per_block_limit: 1024
              threads_per_warp: 32
              block_dim_limit_x: {2**31 - 1}
              block_dim_limit_y: 65535
              block_dim_limit_z: 65535
            }}
        """


_H100 = Card(
    kind="NVIDIA H100 80GB HBM3",
    generation=9,
    cores=132,
    clock_ghz=1.98,
    matrix_clock_ghz=1.83,
    matrix_width=512,
    memory=84_942_979_072,
    memory_speed=3_352_320_000_000,
    cache=52_428_800,
    nvlink=450e9,
)
CARDS = {
    "a100": Card(
        kind="NVIDIA A100-SXM4-80GB",
        generation=8,
        cores=108,
        clock_ghz=1.41,
        matrix_clock_ghz=1.41,
        matrix_width=256,
        memory=85_100_068_864,
        memory_speed=2_039_040_000_000,
        cache=41_943_040,
        nvlink=300e9,
        nvlinks=12,
        float_units=64,
        shared_memory=167936,
    ),
    "h100": _H100,
    "h200": dataclasses.replace(
        _H100, kind="NVIDIA H200", memory=151_397_597_184, memory_speed=4_800_000_000_000
    ),
    "b200": Card(
        kind="NVIDIA B200",
        generation=10,
        cores=148,
        clock_ghz=1.965,
        matrix_clock_ghz=1.835,
        matrix_width=1024,
        memory=191_502_876_672,
        memory_speed=7_672_320_000_000,
        cache=132_644_864,
        nvlink=900e9,
    ),
}
