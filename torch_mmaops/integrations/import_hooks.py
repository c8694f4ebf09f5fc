"""Loads an integration only when the program imports its library, which is slow to import."""

import importlib
from types import ModuleType

import wrapt

from torch_mmaops.integrations import accelerate, model_size, peft
from torch_mmaops.integrations.library_saves import wrap_save_method
from torch_mmaops.torch_internals import INDUCTOR_GRAPH_CALL, INDUCTOR_GRAPH_MODULE
from torch_mmaops.weights.write_detector import run_inductor_graph


@wrapt.when_imported("torch.distributed.tensor")
def _load_dtensor_integration(module: ModuleType) -> None:
    importlib.import_module("torch_mmaops.integrations.dtensor")


@wrapt.when_imported(INDUCTOR_GRAPH_MODULE)
def _load_inductor_integration(module: ModuleType) -> None:
    wrapt.wrap_function_wrapper(module, INDUCTOR_GRAPH_CALL, run_inductor_graph)


@wrapt.when_imported("transformers.modeling_utils")
def _load_transformers_integration(module: ModuleType) -> None:
    from torch_mmaops.integrations.transformers.registration import install_integration

    install_integration()


wrapt.register_post_import_hook(accelerate.install_integration, "accelerate.hooks")
wrapt.register_post_import_hook(peft.install_integration, "peft")


# These hooks also cover a model of which only a part was converted.


@wrapt.when_imported("diffusers.models.modeling_utils")
def _load_diffusers_model_integration(module: ModuleType) -> None:
    wrap_save_method(module.ModelMixin, "save_pretrained")
    footprint = model_size.get_memory_footprint
    wrapt.wrap_function_wrapper(module.ModelMixin, footprint.__name__, footprint)


@wrapt.when_imported("diffusers.pipelines.pipeline_utils")
def _load_diffusers_pipeline_integration(module: ModuleType) -> None:
    wrap_save_method(module.DiffusionPipeline, "save_pretrained")


@wrapt.when_imported("huggingface_hub.hub_mixin")
def _load_hub_mixin_integration(module: ModuleType) -> None:
    wrap_save_method(module.ModelHubMixin, "save_pretrained")


@wrapt.when_imported("sentence_transformers")
def _load_sentence_transformers_integration(module: ModuleType) -> None:
    for model_class in (module.SentenceTransformer, module.CrossEncoder):
        wrap_save_method(model_class, "save")
