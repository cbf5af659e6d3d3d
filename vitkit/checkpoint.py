"""A saved model, of ours or of another library: its config, weights and preprocessing, and any adapter."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .adapters import Adapter
from .compatibility import requested_adapter
from .configuration import ViTConfig
from .framing import PROCESSOR_FILE
from .image_processing import VitkitImageProcessor
from .repository import (
    HUB_OPTIONS,
    NeedsVitkit,
    State,
    converters_for,
    find_file,
    hub_options,
    read_config,
    read_weights,
)
from .vit import pair


@dataclass(frozen=True)
class Checkpoint:
    source: str | Path  # the folder or Hub id with the weights
    hub: dict[str, Any]  # its `hub_options`
    adapter: Adapter | None = None

    @classmethod
    def find(cls, source: str | Path, **hub: Any) -> "Checkpoint":
        """`source` may hold a model, an adapter, or both."""
        adapter = Adapter.find(source, **hub)
        if adapter is None:
            return cls(source, hub)
        base, base_hub = adapter.base()
        return cls(base, base_hub, adapter)

    @classmethod
    def requested(cls, source: str | Path, options: dict[str, Any]) -> "Checkpoint":
        """The one that the arguments of `from_pretrained` ask for."""
        adapter_source, revision = requested_adapter(options)
        if adapter_source is None:
            return cls.find(source, **hub_options(options))
        checkpoint = cls.find(adapter_source, **hub_options(options | {"revision": revision}))
        if checkpoint.adapter is None:
            raise OSError(f"the adapter {adapter_source} is out of reach; check the connection and the cache")
        return checkpoint

    def has_config_other_than(self, source: str | Path) -> bool:
        """Whether an adapter that lies elsewhere than `source` has a config.json beside it."""
        adapter = self.adapter
        if adapter is None or str(adapter.source) == str(source):
            return False
        return find_file(adapter.source, "config.json", **adapter.hub) is not None

    def settings(self) -> dict[str, Any]:
        """config.json as it is, in whichever library's terms."""
        return read_config(self.source, **self.hub)

    def config(self) -> ViTConfig:
        """The config that the weights were saved with."""
        config: ViTConfig = ViTConfig.from_pretrained(self.source, **self.hub)
        config.name_or_path = self.source
        return config

    def changed_config(self, options: dict[str, Any]) -> tuple[ViTConfig, dict[str, Any]]:
        """The config with those of the options that belong to it, and the other options."""
        source, hub = self._holder("config.json")
        options = {name: value for name, value in options.items() if name not in HUB_OPTIONS}
        return ViTConfig.from_pretrained(source, return_unused_kwargs=True, **options, **hub)

    def weights(self, allow_pickle: bool, variant: str | None) -> State:
        state = read_weights(self.source, allow_pickle, variant, **self.hub)
        settings = self.settings()
        if settings.get("model_type") == ViTConfig.model_type:
            return state
        return converters_for(self.source).convert_weights(state, settings, self.source)

    def processor(self) -> VitkitImageProcessor | None:
        source, hub = self._holder(PROCESSOR_FILE)
        return VitkitImageProcessor.of_checkpoint(source, **hub)

    def processor_for(self, wanted: ViTConfig, saved: ViTConfig) -> VitkitImageProcessor | None:
        """The preprocessing, following any change of size or channels, if there is one that this code can read."""
        try:
            processor = self.processor()
        except NeedsVitkit:
            return None
        if processor is None:
            return None
        resized = pair(wanted.image_size) != pair(saved.image_size)
        return processor.fitted(wanted.image_size if resized else None, wanted.num_channels)

    def _holder(self, name: str) -> tuple[str | Path, dict[str, Any]]:
        """A file saved beside an adapter, such as a config with its labels, comes before its base model's."""
        if self.adapter and find_file(self.adapter.source, name, **self.adapter.hub):
            return self.adapter.source, self.adapter.hub
        return self.source, self.hub
