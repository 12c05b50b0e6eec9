import pytest
from torch import nn

from compilepath._compat import torchrec_sharded
from compilepath.errors import UnsupportedTorchError


def test_a_private_attribute_that_has_gone_is_named():
    with pytest.raises(UnsupportedTorchError, match="Identity has no _embedding_names"):
        torchrec_sharded.parts_of(nn.Identity(), pooled=True)
