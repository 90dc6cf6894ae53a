"""What torch 2.4's Dynamo cannot trace, or traces badly. Importing this module imports Dynamo.

A graph break inside a loop over a model's layers leaves that whole loop uncompiled, so each gap here is costly.
The wrappers have wrapt's form, and their first positional argument is Dynamo's translator.
"""

# mypy: disable-error-code="call-overload, call-arg, union-attr"
# The types that mypy sees are those of the current torch.

from __future__ import annotations

import os
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch._dynamo import trace_rules, variables
from torch._dynamo.exc import unimplemented
from torch._dynamo.guards import install_guard
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import AttrSource, GetItemSource
from torch._dynamo.variables import ConstantVariable
from torch._dynamo.variables.builder import VariableBuilder
from torch.nn import Module, ModuleList, RNNBase, Sequential

Method = Callable[..., Any]

_CONTEXTS = "_context_variables"  # On a graph: the values that each `ContextVar` has been set to, latest last.
# Dynamo mistakes these helpers of the attention layers for ops, and stops when they return no tensor.
_HELPERS = """
    functional._canonical_mask functional._none_or_dtype modules.activation._arg_requires_grad
    modules.activation._check_arg_device modules.transformer._detect_is_causal_mask modules.transformer._get_seq_len
""".split()  # noqa: SIM905


def fill_the_gaps(patch: Callable[[Any, str, Method], None]) -> None:
    variables.torch.constant_fold_functions[torch.nn.modules.activation._is_make_fx_tracing] = None
    for name in _HELPERS:
        trace_rules.torch_non_c_binding_in_graph_functions.pop(f"torch.nn.{name}", None)
    trace_rules.get_torch_obj_rule_map.cache_clear()

    patch(variables.UnspecializedNNModuleVariable, "var_getattr", _member_of_a_module)
    patch(variables.UnspecializedNNModuleVariable, "unpack_var_sequence", _children)
    patch(variables.UnspecializedNNModuleVariable, "call_method", _slice_of_a_module_list)
    patch(variables.UserDefinedObjectVariable, "call_hasattr", _has_attribute)
    patch(variables.UserDefinedObjectVariable, "var_getattr", _container_of_a_class)
    patch(variables.UserDefinedObjectVariable, "call_method", _context_variable)
    patch(OutputGraph, "compile_subgraph", _unless_a_context_is_changed)
    patch(variables.UserMethodVariable, "var_getattr", _function_of_a_method)
    patch(variables.UserMethodVariable, "call_function", _environment_variable)
    patch(variables.UserMethodVariable, "call_function", _unchanged_weights)


def _member_of_a_module(wrapped: Method, module: Any, args: Any, kwargs: Any) -> Any:
    """Find a member in its dict. Dynamo would fetch it at each call through `Module.__getattr__`, which is slow."""
    (translator, name), value = args, module.value
    is_assigned = translator.output.side_effects.has_pending_mutation_of_attr(module, name)
    if module.source is not None and not (is_assigned or name in vars(value) or hasattr(type(value), name)):
        for holder in ("_parameters", "_buffers", "_modules"):
            members = vars(value).get(holder, {})
            if name in members and members[name] is getattr(value, name, None):
                source = GetItemSource(AttrSource(module.source, holder), name)
                return VariableBuilder(translator, source)(members[name])
    return wrapped(*args, **kwargs)


def _children(wrapped: Method, module: Any, args: Any, kwargs: Any) -> Any:
    """Iterate over a container's dict. Dynamo would index the container, and miss a layer that is appended later."""
    if getattr(module.value_type, "__iter__", None) not in (Sequential.__iter__, ModuleList.__iter__):
        return wrapped(*args, **kwargs)
    (translator,) = args
    values = module.var_getattr(translator, "_modules").call_method(translator, "values", [], {})
    return [each.realize() for each in values.unpack_var_sequence(translator)]


class _SliceOfModules(variables.TupleVariable):
    """A slice of a `ModuleList`. Code that outlives the graph gets a real one, from `source`."""

    def python_type(self) -> type:
        return ModuleList

    def reconstruct(self, codegen: Any) -> None:
        self.source.reconstruct(codegen)


def _slice_of_a_module_list(wrapped: Method, module: Any, args: Any, kwargs: Any) -> Any:
    translator, name, operands = args[:3]
    if name == "__getitem__" and module.value_type is ModuleList and module.source is not None:
        (index,) = operands
        if isinstance(index, variables.SliceVariable):
            part = index.as_python_constant()
            children = module.unpack_var_sequence(translator)[part]
            return _SliceOfModules(children, source=GetItemSource(module.source, part))
    return wrapped(*args, **kwargs)


def _has_attribute(wrapped: Method, owner: Any, args: Any, kwargs: Any) -> Any:
    """Correct `hasattr(module, "__name__")` and the like, for which Dynamo finds the attribute of the class itself."""
    (translator, name), found = args, wrapped(*args, **kwargs)
    is_assigned = translator.output.side_effects.has_pending_mutation_of_attr(owner, name)
    is_mistaken = isinstance(owner.value, Module) and hasattr(type, name) and not hasattr(owner.value, name)
    return ConstantVariable.create(False) if is_mistaken and not is_assigned else found


def _container_of_a_class(wrapped: Method, owner: Any, args: Any, kwargs: Any) -> Any:
    """Trace a dict, list or tuple that an object inherits from its class, such as a registry."""
    (translator, name), found = args, wrapped(*args, **kwargs)
    if type(found) is variables.GetAttrVariable and found.source is not None:
        value = getattr(type(owner.value), name, None)
        if type(value) in (dict, list, tuple) and value is getattr(owner.value, name):
            return VariableBuilder(translator, found.source)(value)
    return found


def _function_of_a_method(wrapped: Method, method: Any, args: Any, kwargs: Any) -> Any:
    translator, name = args
    if name == "__func__" and method.source is not None:
        return VariableBuilder(translator, AttrSource(method.source, name))(method.fn)
    return wrapped(*args, **kwargs)


def _environment_variable(wrapped: Method, method: Any, args: Any, kwargs: Any) -> Any:
    """Trace `os.environ.get` for a variable that is not set, with a guard that it stays so."""
    _, operands, options = args
    owner = method.obj
    if method.fn is type(os.environ).get and getattr(owner, "value", None) is os.environ and not options:
        name, *default = operands
        if owner.source is not None and name.is_python_constant() and name.value not in os.environ:
            install_guard(owner.source.make_guard(_guard(lambda environ: name.value not in environ)))
            return default[0] if default else ConstantVariable.create(None)
    return wrapped(*args, **kwargs)


def _unchanged_weights(wrapped: Method, method: Any, args: Any, kwargs: Any) -> Any:
    """Make a guard of a recurrent layer's test for replaced weights, whose weak references Dynamo cannot call."""
    (translator, *_), layer, have_changed = args, method.obj, RNNBase._weights_have_changed
    if method.fn is have_changed and layer.source is not None and not have_changed(layer.value):
        holders = layer, layer.var_getattr(translator, "_parameters").realize()
        if not any(each.mutable_local and translator.output.side_effects.is_modified(each) for each in holders):
            is_unchanged = _guard(lambda now: isinstance(now, RNNBase) and not have_changed(now))
            install_guard(layer.source.make_guard(is_unchanged))
            return ConstantVariable.create(False)
    return wrapped(*args, **kwargs)


def _context_variable(wrapped: Method, variable: Any, args: Any, kwargs: Any) -> Any:
    """Trace a `ContextVar` that starts as a constant, and that a called function sets and then resets."""
    (translator, name, operands, *_), context = args, variable.value
    if type(context) is not ContextVar or variable.source is None:
        return wrapped(*args, **kwargs)
    values = vars(translator.output).setdefault(_CONTEXTS, {}).setdefault(context, [])
    if name == "get" and values:
        return values[-1]
    if name == "get" and not operands and ConstantVariable.is_literal(value := _value_of(context)):
        install_guard(variable.source.make_guard(_guard(lambda now: now is context and _value_of(now) is value)))
        return ConstantVariable.create(value)
    if name == "set" and translator is not translator.output.root_tx:
        values.append(operands[0])
        return _Token(values, len(values))
    if name == "reset" and isinstance(token := operands[0], _Token) and token.place == (id(values), len(values)):
        values.pop()
        return ConstantVariable.create(None)
    return wrapped(*args, **kwargs)


class _Token(variables.VariableTracker):
    def __init__(self, values: list[Any], depth: int) -> None:
        super().__init__()
        self.place = id(values), depth


def _value_of(context: ContextVar[Any]) -> Any:
    try:
        return context.get()
    except LookupError:
        return LookupError


def _unless_a_context_is_changed(wrapped: Method, output: Any, args: Any, kwargs: Any) -> Any:
    if any(vars(output).get(_CONTEXTS, {}).values()):
        unimplemented("a ContextVar is set and not reset")
    return wrapped(*args, **kwargs)


def _guard(holds: Callable[[Any], bool]) -> Callable[[Any, Any], None]:
    """A guard that tests its source's value."""
    return lambda builder, guard: builder.get_guard_manager(guard).add_lambda_guard(holds, [f"holds({guard.name})"])
