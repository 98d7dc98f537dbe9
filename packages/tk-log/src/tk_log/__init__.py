"""Run folders, meters and logs for PyTorch that stay true through restarts."""

from tk_log._format.media import Histogram, Image
from tk_log._format.rows import read_metrics
from tk_log._helpers import bool_flag, parameter_table
from tk_log._logging import create_logger, get_logger
from tk_log._meters import AverageMeter, Meters
from tk_log._progress import progress
from tk_log._run.run import Run
from tk_log._table import Table

__all__ = [
    "AverageMeter",
    "Histogram",
    "Image",
    "Meters",
    "Run",
    "Table",
    "bool_flag",
    "create_logger",
    "get_logger",
    "parameter_table",
    "progress",
    "read_metrics",
]
