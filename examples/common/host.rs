//! A host as users type it on a command line. All the examples share this.

use std::net::SocketAddr;

/// Whatever `socket_addrs` takes, with or without the port: `node7`, `node7:7471`, `:7471`,
/// `192.0.2.1`, `2001:db8::1`, `[2001:db8::1]:7471` or `[fe80::1%eth0]:7471`.
#[derive(Clone, Debug)]
pub struct Host(String);

impl Host {
    /// Looks the name up. The list is never empty, and IPv4 addresses come first.
    pub fn resolve(&self, default_port: u16) -> Result<Vec<SocketAddr>, String> {
        let text: &str = self.0.trim();
        let with_port: String = match text.rsplit_once(':') {
            Some((name, _)) if !name.contains(':') || name.contains([']', '%']) => text.into(),
            // Without brackets, every colon of an IPv6 address is its own.
            Some(_) if !text.contains('[') => format!("[{text}]:{default_port}"),
            None if text.is_empty() => return Err("the host is empty".into()),
            _ => format!("{text}:{default_port}"),
        };
        let mut addresses: Vec<SocketAddr> =
            qpair::addresses::socket_addrs(&with_port).map_err(|error| error.to_string())?;
        addresses.sort_by_key(SocketAddr::is_ipv6);
        Ok(addresses)
    }
}

impl From<&str> for Host {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}
