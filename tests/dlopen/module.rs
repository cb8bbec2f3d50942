//! A shared library on qpair, as a Python module is. `scripts/try-dlopen` builds it, with and without
//! feature `dlopen`.

/// Prints the default device, or why there is none.
#[unsafe(no_mangle)]
pub extern "C" fn open_default() {
    println!("{:?}", qpair::Device::open_default());
}
