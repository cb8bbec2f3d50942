//! What keeps a queue pair from being destroyed: multicast groups, and bound windows.

use crate::backend::ProviderQp;
use crate::memory::WindowList;
use crate::sys::Errno;
use crate::values::Gid;

#[derive(Default)]
pub(super) struct Attachments {
    groups: Vec<(Gid, u16)>,
    pub windows: WindowList,
}

impl Attachments {
    pub fn attach(&mut self, qp: &mut ProviderQp, group: Gid, lid: u16) -> Result<(), Errno> {
        if !self.groups.contains(&(group, lid)) {
            qp.attach(group.octets(), lid)?;
            self.groups.push((group, lid));
        }
        Ok(())
    }

    /// False if it was not attached.
    pub fn detach(&mut self, qp: &mut ProviderQp, group: Gid, lid: u16) -> Result<bool, Errno> {
        let Some(position) = self.groups.iter().position(|known| *known == (group, lid)) else {
            return Ok(false);
        };
        qp.detach(group.octets(), lid)?;
        self.groups.swap_remove(position);
        Ok(true)
    }

    /// If one of these fails, the destroy will tell.
    pub fn remove_all(&mut self, qp: &mut ProviderQp) {
        for (group, lid) in self.groups.drain(..) {
            let _ = qp.detach(group.octets(), lid);
        }
        self.windows.deallocate_all();
    }
}
