"""`FleetUtil`: Paddle's helpers for logs, global metrics and program files."""

import logging
import pathlib
from collections.abc import MutableMapping
from typing import Any

import numpy as np

from jaxdist import inspection
from jaxdist.fleet import _dump, _metrics, _programs, _roles
from jaxdist.fleet._metrics import Scope
from jaxdist.fleet._programs import Path
from jaxdist.program import Program

_MODES = ("pslib", "transpiler", "pscore")
_logger = logging.getLogger("jaxdist")


class FleetUtil:
    """Helpers for logs, global metrics and program files.

    A *scope* is a dict from names to this worker's arrays. A *config* is any object with the
    attributes that a method lists; it is never changed. A program file's content shows its
    format, so an `is_text` flag matters only in `program_type_trans`.

    Args:
        mode: `"pslib"`, `"transpiler"` or `"pscore"`, which all mean the same.

    Examples:
        >>> FleetUtil().get_global_auc({"pos": [[0, 1, 1]], "neg": [[1, 1, 0]]}, "pos", "neg")
        0.875
    """

    check_all_trainers_ready = staticmethod(_roles.check_all_trainers_ready)

    def __init__(self, mode: str = "pslib") -> None:
        if mode not in _MODES:
            raise ValueError(f"mode is {mode!r}. Choose one of {list(_MODES)}.")
        self.mode = mode

    def rank0_print(self, s: object) -> None:
        """Prints on worker 0 only."""
        if _roles.worker_index() == 0:
            print(s, flush=True)

    def rank0_info(self, s: object) -> None:
        """Logs to the logger `jaxdist` at level INFO, on worker 0 only."""
        if _roles.worker_index() == 0:
            _logger.info("%s", s)

    def rank0_error(self, s: object) -> None:
        """Logs to the logger `jaxdist` at level ERROR, on worker 0 only."""
        if _roles.worker_index() == 0:
            _logger.error("%s", s)

    def set_zero(
        self,
        var_name: str,
        scope: MutableMapping[str, Any],
        place: object = None,
        param_type: Any = "int64",
    ) -> None:
        """Replaces `scope[var_name]` with NumPy zeros of its shape. `place` is unused."""
        if var_name not in scope:
            raise KeyError(f"The scope has no variable {var_name!r}. It has {list(scope)}.")
        scope[var_name] = np.zeros(np.shape(scope[var_name]), param_type)

    def get_global_auc(
        self, scope: Scope, stat_pos: str = "_generated_var_2", stat_neg: str = "_generated_var_3"
    ) -> float | None:
        """Returns the AUC over all workers' rows. Every worker calls it.

        Args:
            scope: The counts of this worker's own rows.
            stat_pos: Names the positives' histogram, `(1, B)` or `(B,)`, by rising score.
            stat_neg: Names the negatives'.

        Returns:
            The AUC; 0.5 if a class is empty, and None if any worker lacks a histogram.
        """
        return _metrics.global_auc(scope, stat_pos, stat_neg)

    def print_global_auc(
        self,
        scope: Scope,
        stat_pos: str = "_generated_var_2",
        stat_neg: str = "_generated_var_3",
        print_prefix: str = "",
    ) -> None:
        """Prints `get_global_auc` on worker 0. Every worker calls it."""
        self._print_figures(print_prefix, {"auc": self.get_global_auc(scope, stat_pos, stat_neg)})

    def get_global_metrics(
        self,
        scope: Scope,
        stat_pos_name: str = "_generated_var_2",
        stat_neg_name: str = "_generated_var_3",
        sqrerr_name: str = "sqrerr",
        abserr_name: str = "abserr",
        prob_name: str = "prob",
        q_name: str = "q",
        pos_ins_num_name: str = "pos",
        total_ins_num_name: str = "total",
    ) -> list[Any]:
        """Returns the figures of a click-through model over all workers. Every worker calls it.

        The names are those of the two histograms of `get_global_auc`, and of this worker's sums
        of squared errors, absolute errors, scores, q values, positives and rows.

        Returns:
            `[auc, bucket_error, mae, rmse, actual_ctr, predicted_ctr, copc, mean_q, total]`, as
            `jaxdist.click_through` defines them, or nine Nones if any worker lacks a variable.
        """
        sums = (sqrerr_name, abserr_name, prob_name, q_name, pos_ins_num_name, total_ins_num_name)
        return _metrics.global_metrics(scope, (stat_pos_name, stat_neg_name), sums)

    def print_global_metrics(
        self,
        scope: Scope,
        stat_pos_name: str = "_generated_var_2",
        stat_neg_name: str = "_generated_var_3",
        sqrerr_name: str = "sqrerr",
        abserr_name: str = "abserr",
        prob_name: str = "prob",
        q_name: str = "q",
        pos_ins_num_name: str = "pos",
        total_ins_num_name: str = "total",
        print_prefix: str = "",
    ) -> None:
        """Prints `get_global_metrics` on worker 0. Every worker calls it."""
        sums = (sqrerr_name, abserr_name, prob_name, q_name, pos_ins_num_name, total_ins_num_name)
        values = self.get_global_metrics(scope, stat_pos_name, stat_neg_name, *sums)
        self._print_figures(print_prefix, dict(zip(_metrics.FIGURES, values, strict=True)))

    def _print_figures(self, prefix: str, figures: dict[str, Any]) -> None:
        shown = (f"{n}={v:.6g}" if isinstance(v, float) else f"{n}={v}" for n, v in figures.items())
        self.rank0_print(" ".join(filter(None, [prefix, "global", *shown])))

    def program_type_trans(self, prog_dir: Path, prog_fn: str, is_text: bool) -> str:
        """Writes a program file in its other form beside it, and returns the new file's name.

        Args:
            prog_dir: The folder.
            prog_fn: The file's name, to which `.bin` or `.pbtxt` is appended.
            is_text: Whether the *input* is text, so that the output is binary.
        """
        name = f"{prog_fn}{'.bin' if is_text else '.pbtxt'}"
        source, destination = pathlib.Path(prog_dir, prog_fn), pathlib.Path(prog_dir, name)
        inspection.convert(source, destination, text=not is_text)
        return name

    def parse_program_proto(self, prog_path: Path, is_text: bool, output_dir: Path) -> None:
        """Lists a program in `ops.log`, `vars_all.log` and `vars_persistable.log`."""
        inspection.write_logs(prog_path, output_dir)

    def draw_from_program(self, program: Program, output_dir: Path, output_name: str) -> None:
        """Writes `<output_name>.dot` and, with Graphviz, `<output_name>.pdf`.

        Raises:
            FileNotFoundError: Graphviz is missing. The `.dot` file has been written.
        """
        _programs.draw(program, output_dir, output_name)

    def draw_from_program_file(
        self, model_filename: Path, is_text: bool, output_dir: Path, output_filename: str
    ) -> None:
        """Like `draw_from_program`, for a program file or a bundle."""
        _programs.draw(_programs.load_program(model_filename), output_dir, output_filename)

    def check_two_programs(self, config: Any) -> bool:
        """Returns whether each weight of a pruned program is in a training program, and alike.

        Weights that are absent, or differ in shape or dtype, are logged.

        Args:
            config: Has `train_prog_path`, `pruned_prog_path` and `draw`. With `draw`, the pruned
                program is drawn beside its file as `draw_out_name`, with those weights in red.
        """
        path = pathlib.Path(config.pruned_prog_path)
        pruned = _programs.load_program(path)
        report = inspection.compare(config.train_prog_path, pruned)
        _logger.log(logging.INFO if report else logging.WARNING, "%s", report)
        if config.draw:
            _programs.draw(pruned, path.parent, config.draw_out_name, report.problems)
        return report.ok

    def check_vars_and_dump(self, config: Any) -> list[np.ndarray]:
        """Runs a program once over a bundle's weights, and logs and returns the fetched outputs.

        Args:
            config: Has these attributes.

                - `dump_model_dir`: a bundle, as `jaxdist.save` writes it.
                - `dump_program_filename`: a program file in it, such as its own `program.mlirbc`.
                - `save_params_filename`: None.
                - `feed_config`: has `feeded_vars_names` and, in the same order,
                  `feeded_vars_dims` (a sample's shape), `feeded_vars_types` and
                  `feeded_vars_filelist`. Files are used whole; None gives random feeds.
                - `batch_size`: the rows of random feeds.
                - `fetch_config`: has `fetch_vars_names`, the outputs to return, or None for all.

        Raises:
            ValueError: The weights, the config or a feed file do not fit the program, or a
                random feed would have a LoD level above 1.
        """
        result = _dump.run(config)
        for name, array in result.outputs.items():
            _logger.info("Fetched %r: %s", name, array)
        if result.non_finite is not None:
            _logger.warning("%s", result.non_finite)
        return list(result.outputs.values())
