"""A run that starts from a continuous model goes on with that model's embeddings and noise."""

import dataclasses

from dlmjax.config.parsing import with_values
from dlmjax.config.settings import Settings
from dlmjax.storage.finding import FindModel


def with_inherited_latent(settings: Settings, find_model: FindModel) -> Settings:
    """Keys that the user set stay, so that a conflict with the weights is refused and not overridden."""
    if not settings.init_from or settings.objective.name not in ("continuous", "classifier"):
        return settings
    latent = find_model(settings.init_from, settings.from_step).config.latent
    if latent is None:
        return settings
    values = {f"objective.continuous.{key}": value for key, value in dataclasses.asdict(latent).items()}
    given = settings.provenance.get("set", values)
    return with_values(settings, {key: value for key, value in values.items() if key not in given})
