//! How packets travel, beyond their source and destination.

use crate::error::{Error, Result};
use crate::sys::ibv_ah_attr;
use crate::values::{AckTimeout, Endpoint};

/// Quality of service and routing for a connection or an address handle. An option that is not
/// set is 0, except for the hop limit, which is 64. With rdma_cm, it is what rdma_cm resolved.
#[doc(alias("ibv_ah_attr", "ibv_global_route"))]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct PathOptions {
    service_level: Option<u8>,
    traffic_class: Option<u8>,
    flow_label: Option<u32>,
    hop_limit: Option<u8>,
    static_rate: Option<u8>,
    source_path_bits: Option<u8>,
}

macro_rules! options {
    ($($(#[$doc:meta])* $name:ident: $int:ty, $range:expr => $($field:ident).+;)*) => {
        impl PathOptions {
            $(
                $(#[$doc])*
                pub fn $name(self, value: $int) -> Self {
                    Self { $name: Some(value), ..self }
                }
            )*

            pub(crate) fn apply(&self, mut path: ibv_ah_attr) -> Result<ibv_ah_attr> {
                $(if let Some(value) = self.$name {
                    if !$range.contains(&value) {
                        let name = stringify!($name);
                        let range = $range;
                        return Err(Error::invalid(format!("`{name}` is {value}, outside {range:?}")));
                    }
                    path.$($field).+ = value;
                })*
                Ok(path)
            }
        }
    };
}

options! {
    /// The service level, up to 15. On RoCE it is the Ethernet priority.
    #[doc(alias = "sl")]
    service_level: u8, 0..=15 => sl;
    /// The traffic class. On RoCE v2 it is the IP header's DSCP times 4, plus its ECN bits.
    ///
    /// The data of a read travels in the peer's class. A stream handshake tells the peer this one,
    /// and so does the client of rdma_cm; the peer then uses it too, unless it has set its own. If
    /// you exchange endpoints by hand, set it on both sides.
    traffic_class: u8, 0..=255 => grh.traffic_class;
    /// The flow label, of 20 bits. On RoCE v2 it chooses the UDP source port.
    flow_label: u32, 0..=0xf_ffff => grh.flow_label;
    /// How many routers a packet may pass, from 1.
    hop_limit: u8, 1..=255 => grh.hop_limit;
    /// A limit on the rate, as an `ibv_rate` code.
    static_rate: u8, 0..=63 => static_rate;
    /// The low bits of the source LID, for a port with several.
    #[doc(alias = "src_path_bits")]
    source_path_bits: u8, 0..=127 => src_path_bits;
}

impl PathOptions {
    pub(crate) fn chosen_traffic_class(&self) -> Option<u8> {
        self.traffic_class
    }

    /// With the peer's traffic class, unless the user chose one. 0 says that the peer has none.
    pub(crate) fn or_traffic_class(self, of_peer: u8) -> Self {
        Self { traffic_class: self.traffic_class.or((of_peer != 0).then_some(of_peer)), ..self }
    }
}

/// A second path to a connection's peer, which the device can move to if the first one fails.
#[doc(alias = "IBV_QP_ALT_PATH")]
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct AlternatePath {
    pub(crate) port: u8,
    pub(crate) peer: Endpoint,
    pub(crate) options: PathOptions,
    pub(crate) timeout: Option<AckTimeout>,
}

impl AlternatePath {
    /// A path from our `port` to the address in `peer`, in the connection's partition.
    pub fn new(port: u8, peer: Endpoint) -> Self {
        Self { port, peer, options: PathOptions::default(), timeout: None }
    }

    /// How packets travel on it.
    pub fn options(self, options: PathOptions) -> Self {
        Self { options, ..self }
    }

    /// How long to wait for an acknowledgement on it. The default is 537 ms.
    pub fn timeout(self, timeout: AckTimeout) -> Self {
        Self { timeout: Some(timeout), ..self }
    }
}
