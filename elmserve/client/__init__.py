"""The Python client. It imports nothing of the server, so a user's own models.py is safe."""

from elmserve.client.api import Client
from elmserve.client.results import ElmserveError, Model, Prediction, Taught, Update

__all__ = ["Client", "ElmserveError", "Model", "Prediction", "Taught", "Update"]
