"""Fill in report.html.jinja: one page that needs no other file, and holds no embedding or subject id."""

import base64

import jinja2

from veildex_tools.evaluation import figures, published
from veildex_tools.evaluation.experiment import STOLEN_TOKEN, Experiment
from veildex_tools.evaluation.tables import Row


def measure(row: Row, name: str, scale: float = 100, digits: int = 1) -> str:
    """A mean and its interval, in percent unless scaled otherwise."""
    known = [value for value in (row[name], row[f"{name}_ci95"]) if value is not None]
    return " ± ".join(f"{scale * value:.{digits}f}" for value in known) or "n/a"


def summary(experiment: Experiment) -> list[dict[str, str]]:
    """For the terminal: a row for each scheme, under one key."""
    parameters = {setting.label: setting.parameters for setting in experiment.settings}
    searches = experiment.tables["exhaustive"].rows(scenario=STOLEN_TOKEN)
    verifications = experiment.tables["verification"].rows(scenario=STOLEN_TOKEN)
    return [
        {
            "scheme": search["scheme"],
            "FNIR % at FPIR 1%": measure(search, "fnir"),
            "rank 1 %": measure(search, "rank_1"),
            "EER %": measure(verification, "eer", digits=2),
            "parameters": parameters.get(search["scheme"], ""),
        }
        for search, verification in zip(searches, verifications, strict=True)
    ]


def page(experiment: Experiment) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"measure": measure, "commas": "{:,}".format}
    svgs = figures.draw(experiment.tables)
    return environment.get_template("report.html.jinja").render(
        run=experiment,
        published=published,
        plots={name: base64.b64encode(svg).decode() if svg else None for name, svg in svgs.items()},
        **experiment.tables,
    )
