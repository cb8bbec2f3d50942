//! bindgen's output: checked in by `scripts/bindings`, or made anew with feature `bindgen`.
#![allow(dead_code, missing_debug_implementations, missing_docs, nonstandard_style, unused_imports)]
#![allow(clippy::all, clippy::undocumented_unsafe_blocks)]

use libc::{pthread_cond_t, pthread_mutex_t};
use libc::{sockaddr, sockaddr_in, sockaddr_in6, sockaddr_storage};

#[cfg(not(feature = "bindgen"))]
include!("verbs.rs");
#[cfg(feature = "bindgen")]
include!(concat!(env!("OUT_DIR"), "/verbs.rs"));

#[cfg(all(feature = "cm", not(feature = "bindgen")))]
include!("cm.rs");
#[cfg(all(feature = "cm", feature = "bindgen"))]
include!(concat!(env!("OUT_DIR"), "/cm.rs"));
