//! The library's descriptions in the frozen form of the JSON output.

use std::{fmt, fs};

use qpair::{Device, DeviceInfo, GidEntry, LinkLayer, PKey, PortInfo};
use serde::Serialize;

#[derive(Serialize)]
pub struct Identity {
    pub driver: Option<String>,
    firmware: String,
    /// As text, since many JSON readers round numbers of 64 bits.
    guid: String,
    vendor_id: u32,
    part_id: u32,
    pci_address: Option<String>,
    numa_node: Option<u32>,
}

impl Identity {
    pub fn of(device: &Device) -> qpair::Result<Self> {
        let info: &DeviceInfo = device.info();
        let link = fs::read_link(format!("/sys/class/infiniband/{}/device/driver", device.name()));
        Ok(Self {
            driver: link.ok().and_then(|path| Some(path.file_name()?.to_str()?.into())),
            firmware: info.firmware.clone(),
            guid: format!("{:016x}", info.guid),
            vendor_id: info.vendor_id,
            part_id: info.part_id,
            pci_address: device.pci_address()?,
            numa_node: device.numa_node()?,
        })
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { driver, firmware, guid, vendor_id, part_id, pci_address, numa_node } = self;
        driver.iter().try_for_each(|driver| write!(f, "driver {driver}, "))?;
        write!(f, "vendor {vendor_id:#06x}, part {part_id}, firmware {firmware}, GUID {guid}")?;
        pci_address.iter().try_for_each(|address| write!(f, ", PCI {address}"))?;
        numa_node.iter().try_for_each(|node| write!(f, ", NUMA node {node}"))
    }
}

macro_rules! limits {
    ($($name:ident: $type:ty),*) => {
        #[derive(Serialize)]
        pub struct Limits {
            $($name: $type,)*
        }

        impl Limits {
            pub fn of(info: &DeviceInfo) -> Self {
                Self { $($name: info.$name,)* }
            }

            pub fn cells(&self) -> Vec<String> {
                vec![$(format!("{} {}", stringify!($name), self.$name),)*]
            }
        }
    };
}

limits! {
    max_qp: u32, max_qp_wr: u32, max_cqe: u32,
    max_sge: u32, max_sge_rd: u32, completion_vectors: u32,
    max_srq_wr: u32, max_srq_sge: u32, max_mr_size: u64,
    max_qp_rd_atom: u32, max_qp_init_rd_atom: u32, atomics: bool, windows: bool
}

#[derive(Serialize)]
pub struct PortFacts {
    pub number: u8,
    state: String,
    link_layer: String,
    mtu: u32,
    lid: u16,
    max_message: u32,
    speed_mbps: Option<u32>,
}

impl PortFacts {
    pub fn of(device: &Device, number: u8) -> qpair::Result<Self> {
        let port: PortInfo = device.port_info(number)?;
        Ok(Self {
            number,
            state: port.state.to_string(),
            link_layer: port.link_layer.to_string(),
            mtu: port.mtu.bytes(),
            lid: port.lid,
            max_message: port.max_message,
            speed_mbps: device.port_speed_mbps(number)?,
        })
    }
}

impl fmt::Display for PortFacts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { number, state, link_layer, mtu, lid, max_message, speed_mbps } = self;
        write!(f, "port {number}: {state}, {link_layer}, MTU {mtu}, ")?;
        speed_mbps
            .iter()
            .try_for_each(|&speed| write!(f, "{} Gb/s, ", f64::from(speed) / 1000.0))?;
        if *lid != 0 {
            write!(f, "LID {lid}, ")?;
        }
        write!(f, "messages up to {max_message} bytes")
    }
}

#[derive(Serialize)]
pub struct GidFacts {
    pub index: u32,
    pub gid: String,
    pub gid_type: String,
    pub interface: Option<String>,
}

impl GidFacts {
    pub fn of(entry: &GidEntry) -> Self {
        Self {
            index: entry.index,
            gid: entry.gid.to_string(),
            gid_type: entry.gid_type.to_string(),
            interface: entry.interface.clone(),
        }
    }
}

#[derive(Serialize)]
pub struct PKeyFacts {
    pub index: u16,
    pub value: u16,
}

impl PKeyFacts {
    pub fn of((index, key): (u16, PKey)) -> Self {
        Self { index, value: key.get() }
    }
}

/// The rule is the one that `Selector` documents.
pub fn why_chosen(port: &PortInfo, source: &GidEntry) -> String {
    match port.link_layer {
        LinkLayer::Ethernet => why_chosen_on_roce(source),
        LinkLayer::InfiniBand => {
            "the port is active, and on InfiniBand its LID and first GID will do".into()
        }
        _ => "the port is active, and peers reach it by GID alone".into(),
    }
}

fn why_chosen_on_roce(source: &GidEntry) -> String {
    let family: &str = if source.gid.to_ip().is_ipv4() { "IPv4" } else { "IPv6" };
    let scope: &str = if source.gid.is_link_local() { "link-local" } else { "routable" };
    format!(
        "it is {}, {scope} and {family}, on an active port. RoCE v2 goes before v1, routable \
         before link-local, IPv4 before IPv6, and then the first",
        source.gid_type
    )
}
