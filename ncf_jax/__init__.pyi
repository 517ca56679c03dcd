from .api import (
    compare as compare,
    evaluate as evaluate,
    load as load,
    prepare as prepare,
    profile as profile,
    read as read,
    split as split,
    train as train,
)
from .data.demo import demo as demo
from .data.interactions import Interactions as Interactions
from .data.splits import Split as Split
from .errors import (
    ConfigError as ConfigError,
    DataError as DataError,
    GateError as GateError,
    NcfError as NcfError,
    NcfWarning as NcfWarning,
    StorageError as StorageError,
    TrainingError as TrainingError,
)
from .evaluation.result import Evaluation as Evaluation
from .frame import Frame as Frame
from .models.encoders import (
    History as History,
    PoolEncoder as PoolEncoder,
    RecurrentEncoder as RecurrentEncoder,
)
from .models.network import NeuMF as NeuMF
from .nightly.update import status as status, update as update
from .recommender import Recommender as Recommender
from .training.batch import Batch as Batch, shard as shard
from .training.loader import Loader as Loader
from .training.loop import make_train_step as make_train_step
from .training.state import TrainState as TrainState
from .version import __version__ as __version__
