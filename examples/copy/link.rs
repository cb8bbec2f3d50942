//! One queue pair, used for one connection after another.

use std::time::Duration;

use qpair::{AnyQp, Cause, Cq, Device, Error, Init, Pd, Qp, QpConfig, Rc, Reset, Rts};

use crate::control::Control;
use crate::failure::Result;
use crate::{Options, SLOTS};

/// A flush is local, so it is quick unless the device is broken.
const FLUSH_TIME: Duration = Duration::from_secs(5);

pub struct Link {
    pub pd: Pd,
    pub cq: Cq,
    /// The queue pair, between connections.
    idle: Option<Qp<Reset>>,
    timeout: Duration,
}

impl Link {
    pub fn open(options: &Options) -> Result<Self> {
        let device: Device = match &options.device {
            Some(name) => Device::open(name)?,
            None => Device::open_default()?,
        };
        // Room for a second queue pair, while the first one's last results are still queued.
        let cq: Cq = device.create_cq(2 * (SLOTS as u32 + 1))?;
        Ok(Self { pd: device.alloc_pd()?, cq, idle: None, timeout: options.timeout() })
    }

    /// RESET to RTS. The peer must be making the same call.
    pub fn connect(&mut self, control: &Control) -> Result<Qp<Rts>> {
        self.init()?.connect_tcp(control.stream(), self.timeout).map_err(|failed| {
            let (error, qp) = failed.into_parts();
            self.retire(qp);
            error.into()
        })
    }

    fn init(&mut self) -> qpair::Result<Qp<Init>> {
        match self.idle.take().map(Qp::into_init) {
            Some(Ok(qp)) => return Ok(qp),
            // The port is still down, say. That is no fault of the queue pair.
            Some(Err(failed)) if failed.cause() == Cause::LibraryRefused => {
                let (error, qp): (Error, AnyQp) = failed.into_parts();
                self.idle = qp.into_reset().ok();
                return Err(error);
            }
            // irdma cannot use a queue pair twice.
            Some(Err(failed)) => eprintln!("taking a fresh queue pair: {failed}"),
            None => {}
        }
        let config: QpConfig = QpConfig::default().send_depth(SLOTS as u32).recv_depth(1);
        Ok(self.pd.create_qp::<Rc>(&self.cq, config)?.into_init()?)
    }

    /// Through ERR to RESET. Afterwards the peer reaches our memory no more, and the buffers of
    /// unfinished reads are back in their pool.
    pub fn retire(&mut self, qp: impl Into<AnyQp>) {
        match self.reset(qp.into()) {
            Ok(qp) => self.idle = Some(qp),
            Err(error) => eprintln!("dropping the queue pair: {error}"),
        }
        while let Ok(Some(_)) = self.cq.poll() {}
    }

    fn reset(&mut self, qp: AnyQp) -> qpair::Result<Qp<Reset>> {
        let mut qp = qp.into_error()?;
        qp.wait_flushed(&mut self.cq, FLUSH_TIME)?;
        Ok(qp.into_reset()?)
    }
}
