"""The kinds of phase that a run is a list of. `contract` says what each must offer to the driver."""

from ncf_jax.runs.phases.carts import Carts
from ncf_jax.runs.phases.contract import Phase
from ncf_jax.runs.phases.least_squares import LeastSquares
from ncf_jax.runs.phases.popularity import Popularity
from ncf_jax.runs.phases.reranker import Reranking
from ncf_jax.runs.phases.sgd import Sgd
from ncf_jax.runs.phases.start import Start

KINDS: dict[str, type[Phase]] = {
    "start": Start,
    "least-squares": LeastSquares,
    "sgd": Sgd,
    "popularity": Popularity,
    "re-ranker": Reranking,
    "carts": Carts,
}
