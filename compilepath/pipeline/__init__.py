"""A training pipeline with the protocol of TorchRec's `TrainPipelineSparseDist`."""

from compilepath.pipeline.pipeline import CompiledAutogradPipeline

__all__ = ["CompiledAutogradPipeline"]
