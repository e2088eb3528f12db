// Runs the steps of a compiled graph. See `nvfuser._backend.lowering.listing`.

#include <algorithm>

#include "python/execute.h"
#include "python/native_function.h"
#include "support/require.h"

namespace nvfuser::python {
namespace {

class Steps {
 public:
  static constexpr const char* kName = "run_steps";
  static constexpr int kArity = 1;

  Steps(const py::iterable& steps, const py::iterable& initial, std::vector<size_t> outputs, const py::iterable& runs,
        Owners& owners)
      : outputs_(std::move(outputs)) {
    for (const py::handle value : initial) initial_.push_back(owners.keep(value));
    for (const py::handle record : steps) {
      const py::dict keywords = record.attr("keywords");
      Step step{.function = owners.keep(record.attr("function")),
                .keywords = keywords.empty() ? nullptr : owners.keep(keywords),
                .takes_sequence = record.attr("takes_sequence").cast<bool>(),
                .operands = record.attr("operands").cast<std::vector<size_t>>(),
                .freed = record.attr("freed").cast<std::vector<size_t>>()};
      const py::object results = record.attr("results");
      step.returns_sequence = py::isinstance<py::slice>(results);
      step.first_result = (step.returns_sequence ? py::object(results.attr("start")) : results).cast<size_t>();
      step.results_end = step.returns_sequence ? results.attr("stop").cast<size_t>() : step.first_result + 1;
      slots_needed_ = std::max(slots_needed_, step.results_end);
      need(step.operands);
      need(step.freed);
      steps_.push_back(std::move(step));
    }
    need(outputs_);
    for (const py::handle record : runs) {
      const auto numbers = [&](const char* name) { return record.attr(name).cast<std::vector<size_t>>(); };
      Run run{owners.keep(record.attr("function")),
              record.attr("first").cast<size_t>(),
              record.attr("end").cast<size_t>(),
              numbers("operands"),
              numbers("results"),
              numbers("repeated")};
      NVF_ENSURE(run.first < run.end && run.end <= steps_.size() && (runs_.empty() || runs_.back().end <= run.first));
      runs_.push_back(std::move(run));
    }
  }

  PyObject* operator()(PyObject* const* arguments) const {
    PyObject* inputs = arguments[0];
    if (!PyList_Check(inputs))
      return PyErr_Format(PyExc_TypeError, "a graph takes a list of inputs, but got %s", Py_TYPE(inputs)->tp_name);
    const std::span given = items_of(inputs);
    const size_t count = given.size() + initial_.size();
    if (count < slots_needed_) return PyErr_Format(PyExc_TypeError, "a graph got only %zu inputs", given.size());
    Scratch<PyObject*, 64> room(count);
    const std::span slots(room.data(), count);
    std::ranges::copy(initial_, std::ranges::copy(given, slots.begin()).out);
    for (PyObject* value : slots) Py_INCREF(value);
    const bool has_run = PyList_SetSlice(inputs, 0, PY_SSIZE_T_MAX, nullptr) == 0 && run_all(slots.data());
    PyObject* outputs = has_run ? tuple_of(outputs_, slots.data()) : nullptr;
    for (PyObject* value : slots) Py_DECREF(value);
    return outputs;
  }

 private:
  static PyObject* tuple_of(const std::vector<size_t>& places, PyObject* const* slots) {
    PyObject* tuple = PyTuple_New(std::ssize(places));
    for (size_t i = 0; tuple && i < places.size(); ++i) PyTuple_SET_ITEM(tuple, i, Py_NewRef(slots[places[i]]));
    return tuple;
  }

  struct Step {
    PyObject* function;
    PyObject* keywords;
    bool takes_sequence;
    bool returns_sequence = false;
    size_t first_result = 0;
    size_t results_end = 0;
    std::vector<size_t> operands;
    std::vector<size_t> freed;

    PyObject* call(PyObject* const* slots) const {
      if (!takes_sequence) {
        Scratch<PyObject*, 16> given(operands.size());
        for (size_t i = 0; const size_t slot : operands) given.data()[i++] = slots[slot];
        return PyObject_VectorcallDict(function, given.data(), operands.size(), keywords);
      }
      PyObject* sequence = tuple_of(operands, slots);
      PyObject* result = sequence ? PyObject_VectorcallDict(function, &sequence, 1, keywords) : nullptr;
      Py_XDECREF(sequence);
      return result;
    }

    /// Returns false, with an error set, if it fails.
    bool run(PyObject** slots) const {
      PyObject* result = call(slots);
      if (!result) return false;
      const bool is_sequence = returns_sequence && (PyList_Check(result) || PyTuple_Check(result));
      const std::span values = is_sequence ? items_of(result) : std::span(&result, 1);
      const bool fits = is_sequence == returns_sequence && first_result + values.size() == results_end;
      for (size_t i = 0; fits && i < values.size(); ++i) Py_SETREF(slots[first_result + i], Py_NewRef(values[i]));
      Py_DECREF(result);
      if (!fits) {
        PyErr_Format(PyExc_ValueError, "%R must return a list of %zu values", function, results_end - first_result);
        return false;
      }
      return true;
    }

    void free(PyObject** slots) const {
      for (const size_t slot : freed) Py_SETREF(slots[slot], Py_NewRef(Py_None));
    }
  };

  /// A planned run, which does the work of the steps from `first` up to `end` unless it returns None.
  struct Run {
    PyObject* function;
    size_t first;
    size_t end;
    std::vector<size_t> operands;
    std::vector<size_t> results;
    /// These steps of it take views that later steps need, so they are run after it.
    std::vector<size_t> repeated;
  };

  /// Like those below, it returns false, with an error set, if it fails.
  bool run_steps(size_t first, size_t end, PyObject** slots) const {
    for (size_t i = first; i < end; ++i) {
      if (!steps_[i].run(slots)) return false;
      steps_[i].free(slots);
    }
    return true;
  }

  bool run_planned(const Run& run, PyObject** slots) const {
    PyObject* operands = tuple_of(run.operands, slots);
    PyObject* made = operands ? PyObject_CallOneArg(run.function, operands) : nullptr;
    Py_XDECREF(operands);
    if (!made) return false;
    const bool has_run = made != Py_None;
    for (size_t i = 0; has_run && i < run.results.size(); ++i)
      Py_SETREF(slots[run.results[i]], Py_NewRef(PyTuple_GET_ITEM(made, i)));
    Py_DECREF(made);
    if (!has_run) return run_steps(run.first, run.end, slots);
    if (!std::ranges::all_of(run.repeated, [&](size_t step) { return steps_[step].run(slots); })) return false;
    for (size_t i = run.first; i < run.end; ++i) steps_[i].free(slots);
    return true;
  }

  bool run_all(PyObject** slots) const {
    size_t next = 0;
    for (const Run& run : runs_) {
      if (!run_steps(next, run.first, slots) || !run_planned(run, slots)) return false;
      next = run.end;
    }
    return run_steps(next, steps_.size(), slots);
  }

  void need(const std::vector<size_t>& slots) {
    for (const size_t slot : slots) slots_needed_ = std::max(slots_needed_, slot + 1);
  }

  std::vector<Step> steps_;
  std::vector<Run> runs_;
  std::vector<PyObject*> initial_;
  std::vector<size_t> outputs_;
  size_t slots_needed_ = 0;
};

/// What `FusionDefinition.execute` does in a warm call without options, but with no Python frame.
struct Launch {
  static constexpr const char* kName = "launch";
  static constexpr int kArity = 1;

  Executor* executor;
  std::optional<int> device;
  PyObject* watchers;
  PyObject* execute_in_full;
  PyObject* raise_with_script;

  PyObject* operator()(PyObject* const* arguments) const {
    PyObject* inputs = arguments[0];
    try {
      if (PyList_GET_SIZE(watchers) == 0) {
        py::object outputs = execute(*executor, inputs, device);
        if (!outputs.is_none()) return outputs.release().ptr();
      }
    } catch (const std::exception&) {
      py::detail::try_translate_exceptions();
      const py::error_already_set error;
      return PyObject_CallFunctionObjArgs(raise_with_script, error.value().ptr(), inputs, nullptr);
    }
    return PyObject_CallOneArg(execute_in_full, inputs);
  }
};

}  // namespace

void bind_steps(py::module_& module) {
  module.def("load_steps", [](const py::iterable& steps, const py::iterable& initial, std::vector<size_t> outputs,
                              const py::iterable& runs) {
    Owners owners;
    Steps loaded(steps, initial, std::move(outputs), runs, owners);
    return native_function(std::move(loaded), owners);
  });
  module.def("load_launch", [](py::handle executor, std::optional<int> device, const py::list& watchers,
                               py::handle execute_in_full, py::handle raise_with_script) {
    Owners owners;
    owners.keep(executor);
    const Launch launch{executor.cast<Executor*>(), device, owners.keep(watchers), owners.keep(execute_in_full),
                        owners.keep(raise_with_script)};
    return native_function(launch, owners);
  });
}

}  // namespace nvfuser::python
