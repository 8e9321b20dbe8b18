"""Finds out whether a loss treats each row of a batch by itself.

The loss is traced at two batch sizes, and both jaxprs are walked in step. The axis that grows is
where the rows are, and a number that differs reveals `len(x)`. Whatever no rule shows to keep the
rows apart counts as mixing them: a false alarm costs speed, but a miss would train wrongly.
"""

from jaxdist.jaxprs.rows._draws import growing_draws, with_own_draws
from jaxdist.jaxprs.rows._tags import SAME, Blame, Mixed, Rows, Same, Tag, Total
from jaxdist.jaxprs.rows._walk import follow_rows

__all__ = [
    "SAME",
    "Blame",
    "Mixed",
    "Rows",
    "Same",
    "Tag",
    "Total",
    "follow_rows",
    "growing_draws",
    "with_own_draws",
]
