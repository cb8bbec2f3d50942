//! Making a queue pair.

use std::sync::Arc;

use super::addressing::Addressing;
use super::config::check_config;
use super::core::Core;
use super::lifecycle::Lifecycle;
use super::queues::Queues;
use crate::backend::{Backend, ProviderQp, Surroundings, check_environment};
use crate::cq::{CqHandle, Reservation, SrqShare};
use crate::device::{Object, Pd};
use crate::error::{Error, ErrorKind, Result};
use crate::kinds::{Mode, QpState, Raw, Reset, Transport, TransportKind};
use crate::qp::{Qp, QpConfig, QpInfo};
use crate::srq::SharedSrq;
use crate::sys::{Errno, ibv_qp_cap};

/// A checked config, with its room in the CQs.
pub(crate) struct Plan {
    pub pd: Pd,
    pub transport: TransportKind,
    pub is_raw: bool,
    /// False for a C object that another library still owns.
    pub is_ours: bool,
    pub unsolicited_writes: bool,
    pub info: QpInfo,
    /// In the CQ of the sends first, and of the receives last, which may be the same one.
    pub reservations: Vec<(CqHandle, Reservation)>,
    pub srq: Option<(Arc<SharedSrq>, SrqShare)>,
}

impl Pd {
    /// Makes a queue pair of the transport `T` that completes on `cq`, a [`Cq`](crate::Cq) or a
    /// [`CqHandle`].
    ///
    /// # Errors
    /// [`LimitExceeded`](ErrorKind::LimitExceeded), naming the device's limit, or
    /// [`CqTooSmall`](ErrorKind::CqTooSmall).
    #[doc(alias = "ibv_create_qp")]
    pub fn create_qp<T: Transport>(
        &self,
        cq: &impl AsRef<CqHandle>,
        config: QpConfig,
    ) -> Result<Qp<Reset, T>> {
        self.create(cq.as_ref(), config)
    }

    /// Makes a queue pair that takes C's work requests as they are, through
    /// [`post_send_raw`](Qp::post_send_raw). Its states are typed and confirmed like any other's.
    /// It cannot use an SRQ.
    pub fn create_raw_qp<T: Transport>(
        &self,
        cq: &impl AsRef<CqHandle>,
        config: QpConfig,
    ) -> Result<Qp<Reset, T, Raw>> {
        self.create(cq.as_ref(), config)
    }

    fn create<T: Transport, M: Mode>(
        &self,
        cq: &CqHandle,
        config: QpConfig,
    ) -> Result<Qp<Reset, T, M>> {
        let exact_inline = config.max_inline.is_some();
        let core =
            Plan::new(self, cq, config, T::KIND, M::RAW).and_then(|plan| plan.create(exact_inline));
        let what =
            || format!("cannot create a queue pair for {} on {}", T::KIND, self.device.name());
        Ok(Qp::wrap(core.map_err(|error| error.context(what()))?.into()))
    }
}

/// A queue is driven either by this library or by the provider, and so are all that share a CQ.
fn check_backends(
    send_cq: &CqHandle,
    recv_cq: &CqHandle,
    srq: Option<&SharedSrq>,
    is_raw: bool,
) -> Result<()> {
    let backend = send_cq.provider_cq().backend();
    let others = [
        ("receive CQ", Some(recv_cq.provider_cq().backend())),
        ("SRQ", srq.map(|srq| srq.handle.backend())),
    ];
    for (what, other) in others {
        if let Some(other) = other.filter(|&other| other != backend) {
            return Err(Error::invalid(format!(
                "its CQ has the back end {backend}, and its {what} has {other}. Make both from one \
                 `Device::with_backend`"
            )));
        }
    }
    if is_raw {
        require_verbs(backend, "a raw queue pair")?;
    }
    if backend == Backend::Mlx5 { check_environment() } else { Ok(()) }
}

fn require_verbs(backend: Backend, what: &str) -> Result<()> {
    if backend == Backend::Verbs {
        return Ok(());
    }
    let message = format!(
        "the CQ has the back end {backend}, and cannot take {what}, which the provider drives. \
         Give it a CQ from `device.with_backend(Backend::Verbs)`"
    );
    Err(Error::new(ErrorKind::Unsupported, message))
}

impl Plan {
    pub fn new(
        pd: &Pd,
        cq: &CqHandle,
        config: QpConfig,
        transport: TransportKind,
        is_raw: bool,
    ) -> Result<Self> {
        let info = check_config(pd, &config, transport, is_raw)?;
        let send_cq = cq.clone();
        let recv_cq = config.recv_cq.unwrap_or_else(|| cq.clone());
        pd.device.require_same(send_cq.device(), "CQ")?;
        pd.device.require_same(recv_cq.device(), "receive CQ")?;
        check_backends(&send_cq, &recv_cq, config.srq.as_deref(), is_raw)?;

        let sends = u64::from(info.send_depth);
        let receives = u64::from(info.recv_depth);
        let reserve = |cq: &CqHandle, entries: u64, what: &str| {
            cq.reserve(entries, is_raw, what).map(|reservation| (cq.clone(), reservation))
        };
        let unsolicited_writes = config.unsolicited_writes;
        let reservations = if unsolicited_writes {
            let for_sends = reserve(&send_cq, sends, "its send queue")?;
            vec![for_sends, (recv_cq.clone(), recv_cq.reserve_for_unsolicited_writes()?)]
        } else if send_cq.id() == recv_cq.id() {
            vec![reserve(&send_cq, sends + receives, "this queue pair")?]
        } else {
            vec![
                reserve(&send_cq, sends, "its send queue")?,
                reserve(&recv_cq, receives, "its receive queue")?,
            ]
        };
        let share = |srq: Arc<SharedSrq>| {
            recv_cq.reserve_for_srq(srq.id, srq.depth).map(|share| (srq, share))
        };
        let srq = config.srq.map(share).transpose()?;
        Ok(Self {
            pd: pd.clone(),
            transport,
            is_raw,
            is_ours: true,
            unsolicited_writes,
            info,
            reservations,
            srq,
        })
    }

    pub fn surroundings(&self) -> Surroundings {
        let cq_at = |position: usize| self.reservations[position].0.provider_cq().clone();
        Surroundings {
            pd: self.pd.handle.clone(),
            send_cq: cq_at(0),
            recv_cq: cq_at(self.reservations.len() - 1),
            srq: self.srq.as_ref().map(|(srq, _)| srq.handle.clone()),
        }
    }

    pub fn check_adoption(&self) -> Result<()> {
        require_verbs(self.surroundings().send_cq.backend(), "an adopted queue pair")
    }

    /// Whether a stale completion could be taken for one of this QP.
    pub fn number_is_stale(&self, qp_num: u32) -> bool {
        self.reservations.iter().any(|(cq, _)| cq.qp_numbers().is_held(qp_num))
    }

    pub fn into_core(self, handle: ProviderQp, granted_send_sge: u32) -> Box<Core> {
        Box::new(Core {
            addressing: Addressing::new(
                self.pd.clone(),
                self.transport,
                handle.number(),
                self.info.mtu,
            ),
            lifecycle: Lifecycle::new(self.info),
            queues: Queues::new(handle, self, granted_send_sge),
        })
    }

    fn create(mut self, exact_inline: bool) -> Result<Box<Core>> {
        let (handle, granted) = self.create_with_fresh_number(exact_inline)?;
        // Some drivers succeed with less than was asked.
        if granted.max_inline_data < self.info.max_inline {
            if exact_inline {
                return Err(self.too_much_inline(granted.max_inline_data));
            }
            self.info.max_inline = granted.max_inline_data;
        }
        let mut core = self.into_core(handle, granted.max_send_sge);
        match core.observe()? {
            QpState::Reset => Ok(core),
            other => Err(Error::new(
                ErrorKind::Unconfirmed,
                format!("it was born in {other}, not RESET"),
            )),
        }
    }

    fn create_with_fresh_number(&mut self, exact_inline: bool) -> Result<(ProviderQp, ibv_qp_cap)> {
        let sets: Vec<_> =
            self.reservations.iter().map(|(cq, _)| cq.qp_numbers().clone()).collect();
        let is_held = |(qp, _): &(ProviderQp, _)| sets.iter().any(|set| set.is_held(qp.number()));
        sets[0].create_unheld(|| self.create_handle(exact_inline), is_held).map_err(|(error, held)| {
            if held == 0 {
                return error;
            }
            error.and(format_args!(
                "{held} QP numbers are those of dropped queue pairs, whose last completions may still \
                 be in a CQ. They are free once their CQs have been polled, or at the latest dropped"
            ))
        })
    }

    fn try_handle(&self, info: QpInfo) -> Result<(ProviderQp, ibv_qp_cap), Errno> {
        let header =
            if self.is_raw || self.srq.is_some() { 0 } else { self.transport.header_sges() };
        let cap = ibv_qp_cap {
            max_send_wr: info.send_depth,
            // Drivers differ in what they make of no receive queue, and agree on an empty one.
            max_recv_wr: info.recv_depth.max(self.srq.is_none().into()),
            max_send_sge: info.max_send_sge,
            max_recv_sge: info.max_recv_sge + header,
            max_inline_data: info.max_inline,
        };
        if self.transport == TransportKind::Srd {
            return super::srd::create(
                &self.pd,
                &self.surroundings(),
                cap,
                self.unsolicited_writes,
            );
        }
        ProviderQp::create(&self.surroundings(), self.transport.code(), cap)
    }

    /// Providers have limits that no attribute gives, and refuse with a bare EINVAL. So the setting
    /// at fault is found by trying.
    fn create_handle(&mut self, exact_inline: bool) -> Result<(ProviderQp, ibv_qp_cap)> {
        let info = self.info;
        let bytes = Object::queue_bytes(info.send_depth, info.max_send_sge, info.max_inline)
            + Object::queue_bytes(info.recv_depth, info.max_recv_sge, 0);
        let device = self.pd.device.clone();
        let failed = |errno| {
            device.cannot_create(Object::Qp(bytes), format_args!("make it with {info:?}"), errno)
        };
        let errno = match self.try_handle(info) {
            Err(errno @ Errno(libc::EINVAL)) => errno,
            Err(errno @ Errno(libc::EOPNOTSUPP))
                if !self.transport.is_connectionless()
                    && super::srd::features(&self.pd).is_ok() =>
            {
                let message = "EFA has no connected transport. Use `Srd` (feature `efa`) or `Ud`";
                return Err(Error::new(ErrorKind::Unsupported, message).with_errno(errno));
            }
            made => return made.map_err(failed),
        };
        let with_inline = |max_inline: u32| QpInfo { max_inline, ..info };
        if let Some(works) = self.largest_that_works(0, info.max_inline, with_inline) {
            if exact_inline {
                return Err(self.too_much_inline(works).with_errno(errno));
            }
            self.info.max_inline = works;
            return self.try_handle(self.info).map_err(failed);
        }

        let least = if exact_inline { info } else { with_inline(0) };
        let too_deep = |name: &str, depth: u32, pieces: u32, works: u32| {
            let message = format!(
                "{name} is {depth}, and with lists of {pieces} pieces the driver takes at most \
                 {works}. Lower one of the two"
            );
            Error::new(ErrorKind::LimitExceeded, message).with_errno(errno)
        };
        let QpInfo { send_depth: sends, recv_depth: receives, .. } = info;
        let by_sends =
            self.largest_that_works(1, sends, |send_depth| QpInfo { send_depth, ..least });
        if let Some(works) = by_sends {
            return Err(too_deep("send_depth", sends, info.max_send_sge, works));
        }
        let shallow = |recv_depth: u32| QpInfo { send_depth: 1, recv_depth, ..least };
        Err(match self.largest_that_works(1, receives, shallow) {
            Some(works) => too_deep("recv_depth", receives, info.max_recv_sge, works),
            None => failed(errno),
        })
    }

    /// The largest value from `least` on with which a QP can be made, given that `fails` cannot.
    fn largest_that_works(
        &self,
        least: u32,
        mut fails: u32,
        with: impl Fn(u32) -> QpInfo,
    ) -> Option<u32> {
        let works_with = |value: u32| self.try_handle(with(value)).is_ok();
        let mut works = Some(least).filter(|&least| least < fails && works_with(least))?;
        while fails - works > 1 {
            let middle = works + (fails - works) / 2;
            if works_with(middle) { works = middle } else { fails = middle }
        }
        Some(works)
    }

    fn too_much_inline(&self, limit: u32) -> Error {
        let QpInfo { max_inline, send_depth, .. } = self.info;
        let message = format!(
            "max_inline is {max_inline}, and with a send_depth of {send_depth} the device's \
             max_inline_data allows at most {limit}. Lower it; some devices take more in a \
             shallower queue"
        );
        Error::new(ErrorKind::LimitExceeded, message)
    }
}
