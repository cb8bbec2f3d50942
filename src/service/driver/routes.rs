//! Which connection a completion belongs to.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::batch::Run;
use crate::service::Snapshot;
use crate::{Completion, Error};

/// The tag of requests that only their QP number tells apart: an SRQ's receives, and those that
/// the library adds by itself.
pub(super) const BY_QP_NUMBER: u64 = 0;
const ONE_TENANT: u64 = 1 << 32;

/// A connection, as the driver sees it.
pub(in crate::service) trait Tenant: Send + Sync {
    fn deliver(&self, run: Run<'_>);

    /// A failure, or a message that gives a window back.
    fn deliver_whole(&self, done: Completion);

    fn fail(&self, reason: Error);

    /// False until it is connected. Messages can come before that.
    fn has_started(&self) -> bool;

    fn snapshot(&self) -> Snapshot;

    /// How many of the SRQ's buffers its unread messages have; `None` if it has none, and is
    /// not connected either.
    fn held_of_srq(&self) -> Option<usize>;

    /// Copies those messages into memory of its own, as far as it has that.
    fn evacuate(&self);

    /// Ends it. If it has ended already or has not started, this throws away what cannot be copied.
    fn cut_off(&self);
}

/// All requests of a connection have one tag. Its low half is a place in this table, and its high
/// half counts that place's tenants, so a late completion finds no stranger there.
#[derive(Default)]
pub(super) struct Routes {
    places: Vec<Tenure>,
    /// The next tag of each free place.
    free: Vec<u64>,
    tags_by_qp: BTreeMap<u32, u64>,
}

struct Tenure {
    tag: u64,
    tenant: Option<Arc<dyn Tenant>>,
}

#[inline]
fn index(tag: u64) -> usize {
    tag as u32 as usize
}

impl Routes {
    /// Gives its tag.
    pub fn add(&mut self, qp_num: u32, tenant: Arc<dyn Tenant>) -> u64 {
        let tag = self.free.pop().unwrap_or_else(|| {
            self.places.push(Tenure { tag: 0, tenant: None });
            ONE_TENANT + self.places.len() as u64 - 1
        });
        self.places[index(tag)] = Tenure { tag, tenant: Some(tenant) };
        self.tags_by_qp.insert(qp_num, tag);
        tag
    }

    pub fn remove(&mut self, tag: u64, qp_num: u32) -> Option<Arc<dyn Tenant>> {
        self.free.push(tag.wrapping_add(ONE_TENANT));
        // A new queue pair may have the number by now.
        if self.tags_by_qp.get(&qp_num) == Some(&tag) {
            self.tags_by_qp.remove(&qp_num);
        }
        self.places[index(tag)].tenant.take()
    }

    #[inline]
    pub fn place_of(&self, done: &Completion) -> Option<usize> {
        let tag = match done.tag() {
            BY_QP_NUMBER => *self.tags_by_qp.get(&done.qp_num())?,
            tag => tag,
        };
        let place = self.places.get(index(tag))?;
        (place.tag == tag && place.tenant.is_some()).then_some(index(tag))
    }

    #[inline]
    pub fn at(&self, place: usize) -> &dyn Tenant {
        self.places[place].tenant.as_deref().expect("`place_of` gave the place")
    }

    pub fn places(&self) -> usize {
        self.places.len()
    }

    pub fn all(&self) -> impl Iterator<Item = &dyn Tenant> {
        self.places.iter().filter_map(|place| place.tenant.as_deref())
    }
}
