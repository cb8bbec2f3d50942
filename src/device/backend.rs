//! Choosing a device's back end.

use super::Device;
use crate::backend::{BACKEND_VARIABLE, Backend, BackendChoice, Provider};
use crate::error::Result;

impl Device {
    /// The same open device, for making things with `backend`, whatever `QPAIR_BACKEND` says.
    ///
    /// A CQ has the back end of the `Device` that made it, and an SRQ that of the `Device` that
    /// made its domain. A queue pair has that of its CQs and its SRQ, which must agree. Memory
    /// serves both back ends, so one program can use them side by side.
    ///
    /// ```
    /// use qpair::{Backend, Device};
    ///
    /// let device = Device::open_default()?;
    /// let device = device.with_backend(Backend::Mlx5).unwrap_or(device);
    /// println!("{} has the back end {}", device.name(), device.backend()?);
    /// # Ok::<(), qpair::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if this device or processor cannot have it.
    pub fn with_backend(&self, backend: Backend) -> Result<Self> {
        let device = Self { backend: BackendChoice::Program(backend), ..self.clone() };
        device.backend()?;
        Ok(device)
    }

    /// The back end of what is made from it: the one [chosen](Self::with_backend), or else the one
    /// that `QPAIR_BACKEND` named when the device was opened, or else [`Backend::Verbs`].
    ///
    /// # Errors
    /// If that variable has an unknown value, or names a back end that this device cannot have.
    /// Making a CQ or an SRQ then fails in the same way.
    pub fn backend(&self) -> Result<Backend> {
        self.require_usable()?;
        let backend = self.backend.get()?;
        self.provider().prepare(backend).map_err(|error| {
            let error =
                error.context(format_args!("{} cannot have the back end {backend}", self.name()));
            match self.backend {
                BackendChoice::Program(_) => error.and("The back end verbs works on every device"),
                BackendChoice::Environment(_) => {
                    error.and(format_args!("Unset {BACKEND_VARIABLE}, which asks for it"))
                }
            }
        })?;
        Ok(backend)
    }

    pub(crate) fn provider(&self) -> &Provider {
        &self.opened.provider
    }
}
