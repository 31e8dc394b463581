"""Fits a rectifier to a file of logits."""

from models.errors import UserError
from models.examples import Examples
from models.fitting import Fit
from models.rectifier import Rectifier
from models.settings import RectifierSettings
from training.encoder import Encoder
from training.sets import VectorSet, shuffled


def fit_rectifier(data: VectorSet, settings: RectifierSettings, seed: int = 0) -> Rectifier:
    if not len(data.labeled):
        raise UserError("None of these logits has a label: give each row its true class.")
    fit = Fit(Rectifier.create(settings, seed), classes=data.classes)
    for batch in Encoder().encode(data, shuffled(data.labeled, seed), "Fitting"):
        fit.add(Examples(batch.features, data.label_names(batch.indices)))
    return fit.finish()
