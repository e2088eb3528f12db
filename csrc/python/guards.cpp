// Evaluates the records of `nvfuser._backend.fuse.guards`, which says what each kind means.

#include <bit>
#include <unordered_map>

#include "python/native_function.h"

namespace nvfuser::python {
namespace {

enum class Kind : uint8_t { Argument, Attribute, Entry, Item, Cell, Call, Is, IsReferent, TypeIs, Same, SameItems };

Kind kind_of(py::handle record) {
  using enum Kind;
  static const std::unordered_map<std::string, Kind> kinds = {{"argument", Argument},
                                                              {"attribute", Attribute},
                                                              {"entry", Entry},
                                                              {"item", Item},
                                                              {"cell", Cell},
                                                              {"call", Call},
                                                              {"is", Is},
                                                              {"is_referent", IsReferent},
                                                              {"type_is", TypeIs},
                                                              {"same", Same},
                                                              {"same_items", SameItems}};
  const auto name = record.attr("kind").cast<std::string>();
  const auto found = kinds.find(name);
  if (found == kinds.end()) throw py::value_error("there is no read or guard of the kind " + name);
  return found->second;
}

// Like the tests of Python's C interface, these give 1, 0, or -1 with an error set.

int same_items(PyObject* collection, PyObject* constants);

int same_text(PyObject* value, PyObject* constant) {
  PyObject* ours = PyObject_Repr(value);
  PyObject* theirs = ours ? PyObject_Repr(constant) : nullptr;
  const int is_same = theirs ? PyObject_RichCompareBool(ours, theirs, Py_EQ) : -1;
  Py_XDECREF(ours);
  Py_XDECREF(theirs);
  return is_same;
}

/// Equality would overlook the type of a number and the sign of a zero.
int same(PyObject* value, PyObject* constant) {
  if (value == constant) return 1;
  if (Py_TYPE(value) != Py_TYPE(constant) || PyBool_Check(value)) return 0;
  if (PyFloat_CheckExact(value))
    return std::bit_cast<int64_t>(PyFloat_AS_DOUBLE(value)) == std::bit_cast<int64_t>(PyFloat_AS_DOUBLE(constant));
  if (PyLong_CheckExact(value) || PyUnicode_CheckExact(value) || PyBytes_CheckExact(value) || PyList_CheckExact(value))
    return PyObject_RichCompareBool(value, constant, Py_EQ);
  return PyTuple_Check(value) ? same_items(value, constant) : same_text(value, constant);
}

int same_items(PyObject* collection, PyObject* constants) {
  const Py_ssize_t size = PyObject_Size(collection);
  if (size != PyTuple_GET_SIZE(constants)) return size < 0 ? -1 : 0;
  if (size == 0) return 1;
  PyObject* items = PySequence_Tuple(collection);
  if (!items) return -1;
  int is_same = PyTuple_GET_SIZE(items) == size;
  for (Py_ssize_t i = 0; i < size && is_same == 1; ++i)
    is_same = same(PyTuple_GET_ITEM(items, i), PyTuple_GET_ITEM(constants, i));
  Py_DECREF(items);
  return is_same;
}

int is_referent(PyObject* value, PyObject* reference) {
  PyObject* referent = PyObject_CallNoArgs(reference);
  if (!referent) return -1;
  const bool is_it = value == referent && referent != Py_None;
  Py_DECREF(referent);
  return is_it;
}

/// The guards as a straight program, in which each read runs once, just before the first guard that needs it.
class Check {
 public:
  static constexpr const char* kName = "check";
  static constexpr int kArity = 1;

  /// With `fetches`, the records are reads, and a call returns their values in a list, or None if one fails.
  Check(const py::iterable& records, bool fetches, const py::type& read_type, py::handle missing, Owners& owners)
      : missing_(owners.keep(missing)), fetches_(fetches) {
    Parsing parsing{read_type, owners, {}, py::list()};
    for (const py::handle record : records) {
      if (fetches) {
        fetched_.push_back(operand(record, owners.keep(py::str()), parsing));
      } else {
        add(record, false, owners.keep(record.attr("label")), parsing);
      }
    }
  }

  PyObject* operator()(PyObject* const* arguments) const {
    Scratch<PyObject*, 128> room(reads_);
    PyObject** values = room.data();
    size_t count = 0;
    PyObject* changed = Py_None;
    for (const Instruction& instruction : instructions_) {
      if (is_read(instruction.kind)) {
        if (PyObject* value = read(instruction, values, arguments[0])) {
          values[count++] = value;
          continue;
        }
      } else if (test(instruction, values) == 1) {
        continue;
      }
      changed = instruction.label;
      break;
    }
    // A read that fails has changed too, but Ctrl-C must reach the caller.
    if (changed != Py_None && PyErr_Occurred()) {
      if (PyErr_ExceptionMatches(PyExc_Exception)) {
        PyErr_Clear();
      } else {
        changed = nullptr;
      }
    }
    PyObject* result = nullptr;
    if (changed && fetches_) {
      result = changed == Py_None ? list_fetched(values) : Py_NewRef(Py_None);
    } else {
      result = Py_XNewRef(changed);
    }
    while (count > 0) Py_DECREF(values[--count]);
    return result;
  }

 private:
  struct Operand {
    /// It is null for the value of a read.
    PyObject* constant = nullptr;
    size_t read = 0;

    PyObject* in(PyObject* const* values) const { return constant ? constant : values[read]; }
  };

  struct Instruction {
    Kind kind;
    Operand first;
    Operand second;
    PyObject* label;
    /// These are the arguments of a call, whose function is `first`.
    std::vector<Operand> arguments;
  };

  struct Parsing {
    const py::type& read_type;
    Owners& owners;
    std::unordered_map<PyObject*, size_t> reads;
    /// They are kept so that no address in `reads` is reused.
    py::list records;
  };

  static bool is_read(Kind kind) { return kind <= Kind::Call; }

  PyObject* list_fetched(PyObject* const* values) const {
    PyObject* list = PyList_New(std::ssize(fetched_));
    for (size_t i = 0; list && i < fetched_.size(); ++i) PyList_SET_ITEM(list, i, Py_NewRef(fetched_[i].in(values)));
    return list;
  }

  Operand operand(py::handle given, PyObject* label, Parsing& parsing) {
    if (!py::type::handle_of(given).is(parsing.read_type)) return {parsing.owners.keep(given)};
    if (!parsing.reads.contains(given.ptr())) {
      add(given, true, label, parsing);
      parsing.records.append(given);
      parsing.reads[given.ptr()] = reads_++;
    }
    return {nullptr, parsing.reads[given.ptr()]};
  }

  void add(py::handle record, bool must_read, PyObject* label, Parsing& parsing) {
    const Kind kind = kind_of(record);
    std::vector<Operand> operands;
    for (const py::handle each : record.attr("operands")) operands.push_back(operand(each, label, parsing));
    bool fits = kind == Kind::Call ? !operands.empty() : operands.size() == (kind == Kind::Argument ? 1 : 2);
    if (fits && kind == Kind::SameItems) fits = operands[1].constant && PyTuple_Check(operands[1].constant);
    if (!fits || is_read(kind) != must_read || !PyUnicode_Check(label))
      throw py::value_error("a guard is malformed: " + std::string(py::repr(record)));
    Instruction instruction{kind, operands.front(), operands.back(), label, {}};
    if (kind == Kind::Call) instruction.arguments.assign(operands.begin() + 1, operands.end());
    instructions_.push_back(std::move(instruction));
  }

  PyObject* read(const Instruction& instruction, PyObject* const* values, PyObject* arguments) const {
    PyObject* first = instruction.first.in(values);
    PyObject* second = instruction.second.in(values);
    switch (instruction.kind) {
      case Kind::Argument:
        return PyObject_GetItem(arguments, first);
      case Kind::Attribute:
        return attribute(first, second);
      case Kind::Entry:
        return entry(first, second);
      case Kind::Item:
        return PyObject_GetItem(first, second);
      case Kind::Cell:
        return cell(first, second);
      default:
        Scratch<PyObject*, 8> given(instruction.arguments.size());
        for (size_t i = 0; const Operand& each : instruction.arguments) given.data()[i++] = each.in(values);
        return PyObject_Vectorcall(first, given.data(), instruction.arguments.size(), nullptr);
    }
  }

  static int test(const Instruction& instruction, PyObject* const* values) {
    PyObject* value = instruction.first.in(values);
    PyObject* expected = instruction.second.in(values);
    switch (instruction.kind) {
      case Kind::Is:
        return value == expected;
      case Kind::IsReferent:
        return is_referent(value, expected);
      case Kind::TypeIs:
        return reinterpret_cast<PyObject*>(Py_TYPE(value)) == expected;
      case Kind::Same:
        return same(value, expected);
      default:
        return same_items(value, expected);
    }
  }

  PyObject* attribute(PyObject* owner, PyObject* name) const {
    PyObject* value = PyObject_GetAttr(owner, name);
    if (value || !PyErr_ExceptionMatches(PyExc_AttributeError)) return value;
    PyErr_Clear();
    return Py_NewRef(missing_);
  }

  PyObject* entry(PyObject* mapping, PyObject* key) const {
    if (PyDict_Check(mapping)) {
      if (PyObject* value = PyDict_GetItemWithError(mapping, key)) return Py_NewRef(value);
      return PyErr_Occurred() ? nullptr : Py_NewRef(missing_);
    }
    const int is_there = PySequence_Contains(mapping, key);
    if (is_there < 0) return nullptr;
    return is_there == 1 ? PyObject_GetItem(mapping, key) : Py_NewRef(missing_);
  }

  PyObject* cell(PyObject* function, PyObject* place) const {
    PyObject* closure = PyFunction_Check(function) ? PyFunction_GET_CLOSURE(function) : nullptr;
    if (!closure) return Py_NewRef(missing_);
    PyObject* cell = PyTuple_GetItem(closure, PyLong_AsSsize_t(place));
    if (!cell) return nullptr;
    PyObject* value = PyCell_GET(cell);
    return Py_NewRef(value ? value : missing_);
  }

  PyObject* missing_;
  bool fetches_;
  std::vector<Instruction> instructions_;
  std::vector<Operand> fetched_;
  size_t reads_ = 0;
};

}  // namespace

void bind_guards(py::module_& module) {
  for (const bool fetches : {false, true}) {
    module.def(fetches ? "load_reads" : "load_guards",
               [fetches](const py::iterable& records, const py::type& read_type, py::handle missing) {
                 Owners owners;
                 Check check(records, fetches, read_type, missing, owners);
                 return native_function(std::move(check), owners);
               });
  }
}

}  // namespace nvfuser::python
