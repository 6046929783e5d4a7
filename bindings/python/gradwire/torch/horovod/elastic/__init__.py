"""The names of `horovod.torch.elastic`. After a loss, gradwire-run starts the script again."""

from gradwire.torch.horovod.elastic.sampler import ElasticSampler
from gradwire.torch.horovod.elastic.state import ObjectState, State, TorchState, run

__all__ = ["ElasticSampler", "ObjectState", "State", "TorchState", "run"]
