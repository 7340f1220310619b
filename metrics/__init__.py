"""The built-in metrics, by name. They know nothing of models or processes. docs/extending.md shows how to add one."""

from plainloop.evaluation.catalog import Catalog
from plainloop.evaluation.metric import Counts, Metric, averaged, batched, per_token, without_text
from plainloop.record import Record

from .lookup import find_metrics
from .normalizers import load_normalizer
from .samples import pass_at

__all__ = ["BUILT_IN", "Counts", "Metric", "Record", "averaged", "batched", "pass_at", "per_token", "without_text"]

BUILT_IN = Catalog(find_metrics, load_normalizer)
