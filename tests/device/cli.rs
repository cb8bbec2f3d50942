//! Filled in together with the programs that it tests.
