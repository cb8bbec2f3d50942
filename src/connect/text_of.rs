//! The text inside one of tokio's `ToSocketAddrs`.
//!
//! That trait is sealed and does not give its text, and tokio's errors do not show it. A bound of
//! our own would shut out callers that are generic over tokio's, and `Any` cannot take a borrowed
//! `&str`. So this compares types with their lifetimes left aside.
#![allow(unsafe_code)]

use std::any::TypeId;

/// The text, and the port if that is given apart. `None` for an address that is no text.
pub(super) fn text_of<'h, T>(host: &'h T) -> Option<(&'h str, Option<u16>)> {
    let whole = |text: &'h str| (text, None);
    let pair = |(text, port): &'h (&'h str, u16)| (*text, Some(*port));
    let owned_pair = |(text, port): &'h (String, u16)| (text.as_str(), Some(*port));
    // SAFETY: each of these types is covariant in its lifetimes, which `host` shows to outlast
    // `'h`. The closures shorten them to `'h`, so no `'static` reference leaves this function.
    unsafe {
        (cast::<T, &str>(host).map(|text| whole(text)))
            .or_else(|| cast::<T, &&str>(host).map(|text| whole(text)))
            .or_else(|| cast::<T, String>(host).map(|text| whole(text)))
            .or_else(|| cast::<T, &String>(host).map(|text| whole(text)))
            .or_else(|| cast::<T, &&String>(host).map(|text| whole(text)))
            .or_else(|| cast::<T, (&str, u16)>(host).map(pair))
            .or_else(|| cast::<T, &(&str, u16)>(host).map(|it| pair(it)))
            .or_else(|| cast::<T, (String, u16)>(host).map(owned_pair))
            .or_else(|| cast::<T, &(String, u16)>(host).map(|it| owned_pair(it)))
    }
}

/// `value`, if `T` is `U` but for its lifetimes.
///
/// # Safety
/// The caller uses no reference inside the result for longer than the borrow of `value`.
unsafe fn cast<T, U: 'static>(value: &T) -> Option<&U> {
    // SAFETY: types that differ only in lifetimes have one layout. The rest is the caller's promise.
    (typeid::of::<T>() == TypeId::of::<U>()).then(|| unsafe { &*std::ptr::from_ref(value).cast() })
}
