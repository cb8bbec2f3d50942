//! The listing for people.

use std::fmt;

use super::{Choice, Listing, Port};
use crate::table::{self, row};

impl fmt::Display for Listing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.host)?;
        for entry in &self.devices {
            write!(f, "\n{}", entry.name)?;
            entry.identity.iter().try_for_each(|identity| write!(f, ": {identity}"))?;
            writeln!(f)?;
            if let Some(limits) = &entry.limits {
                let rows: Vec<Vec<String>> = limits.cells().chunks(3).map(Vec::from).collect();
                table::write(f, 2, &rows)?;
            }
            for port in &entry.ports {
                let is_default = |choice: &Choice| -> bool {
                    choice.device == entry.name && choice.port == port.facts.number
                };
                write_port(f, port, self.default.as_ref().is_some_and(is_default))?;
            }
            entry.error.iter().try_for_each(|error| writeln!(f, "  unusable: {error}"))?;
        }
        if let Some(Choice { device, port, gid_index, reason }) = &self.default {
            writeln!(f, "\nThe default is {device} port {port}, GID {gid_index}: {reason}.")?;
        }
        Ok(())
    }
}

fn write_port(f: &mut fmt::Formatter<'_>, port: &Port, is_default: bool) -> fmt::Result {
    writeln!(f, "  {}", port.facts)?;
    let mark: &str = if is_default { "<- default" } else { "<- best of this port" };
    let mut rows: Vec<Vec<String>> = Vec::new();
    for gid in &port.gids {
        let mark: &str = if port.best_gid_index == Some(gid.index) { mark } else { "" };
        let interface: &str = gid.interface.as_deref().unwrap_or("");
        rows.push(row![format!("GID {}", gid.index), gid.gid, gid.gid_type, interface, mark]);
    }
    for pkey in &port.pkeys {
        rows.push(row![format!("P_Key {}", pkey.index), format!("{:#06x}", pkey.value)]);
    }
    table::write(f, 4, &rows)?;
    port.unusable.iter().try_for_each(|reason| writeln!(f, "    unusable: {reason}"))
}
