// The exceptions that gradwire throws. Each message names the cause, the tensor and the ranks.
#pragma once

#include <stdexcept>

namespace gradwire {

/// The base of every gradwire exception.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A call or a setting was refused on this rank. Nothing was sent, and the runtime stays usable.
class InvalidArgument : public Error {
 public:
  using Error::Error;
};

/// The call does not fit the runtime's state: before start-up, after shutdown, in a forked child.
class StateError : public Error {
 public:
  using Error::Error;
};

/// The ranks described one operation differently. Each of them gets this; the runtime stays usable.
class MismatchError : public Error {
 public:
  using Error::Error;
};

/// The operation needs a rank that has shut down or aborted.
class PeerError : public Error {
 public:
  using Error::Error;
};

/// An operation outlasted the timeout. Fatal: every pending and later call fails with it.
class TimeoutError : public Error {
 public:
  using Error::Error;
};

/// MPI failed, or bytes from a peer made no sense. Fatal, like TimeoutError.
class TransportError : public Error {
 public:
  using Error::Error;
};

/// The runtime could not allocate memory for work that was under way. Fatal, like TimeoutError,
/// unless it is a store's table that cannot grow.
class OutOfMemory : public Error {
 public:
  using Error::Error;
};

}  // namespace gradwire
