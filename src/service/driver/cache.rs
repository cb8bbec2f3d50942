//! The drivers that a listener or a connector makes for itself.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Mutex;

use super::Driver;
use crate::service::{DriverSnapshot, lock};
use crate::{Device, Error, ErrorKind, Result};

/// One for each local address that was used.
pub(in crate::service) struct DriverCache {
    /// Of each one's first CQ.
    capacity: u32,
    /// The ports are 0.
    drivers: Mutex<HashMap<SocketAddr, Driver>>,
}

/// Whether the same call can succeed once other connections are gone.
pub(in crate::service) fn is_shortage(error: &Error) -> bool {
    [ErrorKind::MemoryLockLimit, ErrorKind::OutOfResources].contains(&error.kind())
}

impl DriverCache {
    pub fn new(capacity: u32) -> Self {
        Self { capacity, drivers: Mutex::default() }
    }

    /// Calls `set_up` with the driver of `local`, on the device that `open` gives. That has
    /// `device_name`, if the caller knows.
    ///
    /// A device that was removed and has returned is another device with the same address, and
    /// perhaps the same name. So a driver that fails is replaced, and lives on only for as long as
    /// its connections do.
    pub async fn set_up<T, F: Future<Output = Result<T>>>(
        &self,
        mut local: SocketAddr,
        device_name: Option<String>,
        open: impl Fn() -> Result<Device>,
        set_up: impl Fn(Driver) -> F,
    ) -> Result<T> {
        local.set_port(0);
        let known = lock(&self.drivers).get(&local).cloned();
        if let Some(driver) = known {
            if device_name.is_none_or(|name| name == driver.pd().device().name()) {
                match set_up(driver).await {
                    Err(error) if !is_shortage(&error) => {}
                    outcome => return outcome,
                }
            }
            // Dropped once the lock is free.
            let _stale = lock(&self.drivers).remove(&local);
        }
        let driver = Driver::with_capacity(&open()?.alloc_pd()?, self.capacity)?;
        let driver = lock(&self.drivers).entry(local).or_insert(driver).clone();
        set_up(driver).await
    }

    pub fn snapshots(&self) -> Vec<DriverSnapshot> {
        let drivers = Vec::from_iter(lock(&self.drivers).values().cloned());
        drivers.iter().map(Driver::snapshot).collect()
    }
}
