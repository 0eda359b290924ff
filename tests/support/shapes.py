"""The shapes of Qwen2.5's models."""

from pulse_swarm.config.model_shape import ModelShape

SHAPES = {
    "0.5B": ModelShape(494_032_768, 24, 896, 4864, 896, 128, 151_936, True, "qwen2"),
    "1.5B": ModelShape(1_543_714_304, 28, 1536, 8960, 1536, 256, 151_936, True, "qwen2"),
    "3B": ModelShape(3_085_938_688, 36, 2048, 11008, 2048, 256, 151_936, True, "qwen2"),
    "7B": ModelShape(7_615_616_512, 28, 3584, 18944, 3584, 512, 152_064, False, "qwen2"),
}
