//! The client's request, and the path that it must carry.
//!
//! A request tells the server the path that rdma_cm resolved, and the server's queue pair then uses
//! that MTU, traffic class, service level and flow label. The user gives those only with the queue
//! pair, after the route is resolved, and a resolved path cannot be changed. So if they differ from
//! it, a new identifier resolves the route again.

use std::time::Duration;

use super::identifier::mtu_limit;
use super::resolve::{Ends, PathSource, Resolution};
use crate::error::{Error, Result};
use crate::qp::Core;
use crate::sys::cm::{Event, Id};
use crate::values::{Gid, GidType, PathOptions};
use crate::wait::Deadline;

/// A connection request that waits for its path.
pub(super) struct Unsent {
    pub private_data: Vec<u8>,
    ends: Ends,
    options: PathOptions,
    deadline: Deadline,
    stage: PathOrigin,
    resolution: Option<Resolution>,
}

/// How the identifier's present path came about.
#[derive(Clone, Copy, PartialEq)]
enum PathOrigin {
    First,
    ForTrafficClass,
    Given,
}

impl Unsent {
    pub fn new(ends: Ends, options: PathOptions, private_data: &[u8], deadline: Deadline) -> Self {
        let private_data = private_data.to_vec();
        Self { private_data, ends, options, deadline, stage: PathOrigin::First, resolution: None }
    }

    /// True if the request can be sent. If not, the events of `id` go to `on_event` from now on.
    ///
    /// It waits a little, since a caller that also plays the server may wait for the request before
    /// it polls the client again.
    pub fn prepare(&mut self, id: &mut Id, qp: &Core) -> Result<bool> {
        let briefly = Deadline::after(self.deadline.remaining().min(Duration::from_secs(1)));
        let mut is_ready = self.settle_path(id, qp)?;
        while !is_ready {
            let Some(event) = briefly.wait_on(id.channel(), |_| id.next_event())? else { break };
            is_ready = self.on_event(id, qp, &event)?;
        }
        Ok(is_ready)
    }

    /// True if the path of `id` is the right one. Otherwise `id` has begun to resolve another.
    fn settle_path(&mut self, id: &mut Id, qp: &Core) -> Result<bool> {
        id.check_serves(qp)?;
        let Some(path) = id.path().filter(|_| self.stage != PathOrigin::Given) else {
            return Ok(true);
        };
        let view = qp.addressing.port_view()?;
        let ours = qp.addressing.endpoint();
        let source = view.find(Gid::from(path.source()), ours.gid_type);
        let limit = mtu_limit(qp, &view, source.as_ref());
        let wanted = path.with(&self.options.apply(path.to_ah_attr())?, limit as u8);

        let new_class = Some(wanted.traffic_class()).filter(|&class| class != path.traffic_class());
        let source;
        (self.stage, source) = match new_class {
            // On RoCE the kernel also derives the Ethernet priority from it.
            Some(class)
                if self.stage == PathOrigin::First && ours.gid_type != GidType::InfiniBand =>
            {
                (PathOrigin::ForTrafficClass, PathSource::TypeOfService(class))
            }
            _ if wanted != path => (PathOrigin::Given, PathSource::Given(wanted)),
            _ => return Ok(true),
        };
        id.renew().map_err(|errno| Error::os("create an rdma_cm identifier", errno))?;
        self.resolution = Some(Resolution::start(id, self.ends, source, self.deadline)?);
        Ok(false)
    }

    /// True when the request can be sent.
    pub fn on_event(&mut self, id: &mut Id, qp: &Core, event: &Event) -> Result<bool> {
        let resolved = self.resolution.as_ref().map_or(Ok(false), |it| it.on_event(id, event))?;
        Ok(resolved && self.settle_path(id, qp)?)
    }

    pub fn timed_out(&self) -> Option<Error> {
        self.resolution.as_ref().map(Resolution::timed_out)
    }
}
