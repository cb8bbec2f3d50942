//! The tests that need no device, and so run outside the guest.

mod build_script;
mod compile_fail;
mod formats;
mod layers;
mod layout;
mod snippets;
