//! From an address as people write it to socket addresses.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6, ToSocketAddrs};

use crate::error::{Error, ErrorKind, Result};
use crate::sys::interfaces;
use crate::values::text::{Quoted, is_noise};

/// The addresses that `text` stands for, of which there is at least one. For a host name, it waits
/// as long as the system's resolver does.
///
/// | Text | Stands for |
/// |---|---|
/// | `192.0.2.1:7471`, `[2001:db8::1]:7471` | That address. |
/// | `2001:db8::1:7471`, `:::7471` | Without brackets, the last number is the port. |
/// | `storage1:7471` | The addresses of that host. |
/// | `[fe80::1%eth0]:7471`, `[fe80::1]%eth0:7471` | A link-local address, by the name or the index of the interface. |
/// | `:7471`, `*:7471` | For a listener, every address: first `[::]`, and then `0.0.0.0`. |
///
/// Blanks and quotes around the text are ignored.
///
/// ```
/// let addresses = qpair::addresses::socket_addrs(" [fe80::1%lo]:7471\n")?;
/// assert_eq!(addresses[0].to_string(), "[fe80::1%1]:7471");
/// # Ok::<(), qpair::Error>(())
/// ```
///
/// # Errors
/// [`NoRoute`](ErrorKind::NoRoute), with the text and its fault.
#[doc(alias = "rdma_getaddrinfo")]
pub fn socket_addrs(text: &str) -> Result<Vec<SocketAddr>> {
    WrittenAddress::parse(text, None)?.resolve()
}

/// [`socket_addrs`] on tokio, for whatever tokio's sockets take.
///
/// # Errors
/// Also [`TimedOut`](ErrorKind::TimedOut), if the resolver takes longer than `timeout`.
#[cfg(feature = "tokio")]
pub async fn lookup_host(
    host: impl tokio::net::ToSocketAddrs,
    timeout: std::time::Duration,
) -> Result<Vec<SocketAddr>> {
    let written = match super::text_of::text_of(&host) {
        Some((text, port)) => Some(WrittenAddress::parse(text, port)?),
        None => None,
    };
    let subject = written.as_ref().map_or("the host".into(), |it| Quoted(&it.text).to_string());
    let found = match written {
        Some(WrittenAddress { host: WrittenHost::Name(name), port, .. }) => {
            let lookup = tokio::net::lookup_host((name, port));
            tokio::time::timeout(timeout, lookup).await.map(|found| found.map(Vec::from_iter))
        }
        Some(numeric) => return numeric.resolve(),
        None => {
            let lookup = tokio::net::lookup_host(host);
            tokio::time::timeout(timeout, lookup).await.map(|found| found.map(Vec::from_iter))
        }
    };
    let late = |_| {
        let why = format!("the name server did not answer within {timeout:?}");
        Error::new(ErrorKind::TimedOut, format!("cannot find the address of {subject}: {why}"))
    };
    answer(subject.as_str(), found.map_err(late)?)
}

#[derive(Debug)]
struct WrittenAddress {
    text: String,
    host: WrittenHost,
    port: u16,
}

#[derive(Debug, PartialEq)]
enum WrittenHost {
    Any,
    Ip(IpAddr),
    /// With the name or the index of an interface.
    Scoped(Ipv6Addr, String),
    Name(String),
}

impl WrittenAddress {
    /// `port` is one that was given apart from the text.
    fn parse(text: &str, port: Option<u16>) -> Result<Self> {
        let (host, port) =
            read(text.trim_matches(is_noise), port).map_err(|fault| unusable(text, &fault))?;
        Ok(Self { text: text.into(), host, port })
    }

    fn resolve(self) -> Result<Vec<SocketAddr>> {
        let Self { text, host, port } = self;
        Ok(match host {
            WrittenHost::Any => {
                vec![(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()]
            }
            WrittenHost::Ip(ip) => vec![(ip, port).into()],
            WrittenHost::Scoped(ip, scope) => {
                vec![SocketAddrV6::new(ip, port, 0, interface_index(&text, &scope)?).into()]
            }
            WrittenHost::Name(name) => {
                let found = (name, port).to_socket_addrs().map(Vec::from_iter);
                answer(&Quoted(&text).to_string(), found)?
            }
        })
    }
}

fn unusable(text: &str, fault: &str) -> Error {
    Error::new(ErrorKind::NoRoute, format!("cannot use the address {}: {fault}", Quoted(text)))
}

/// What the resolver has `found` for `subject`.
fn answer(subject: &str, found: std::io::Result<Vec<SocketAddr>>) -> Result<Vec<SocketAddr>> {
    let why = match found {
        Ok(addresses) if !addresses.is_empty() => return Ok(addresses),
        Ok(_) => "it has none".into(),
        Err(error) => error.to_string(),
    };
    let message = format!("cannot find the address of {subject}: {why}");
    Err(Error::new(ErrorKind::NoRoute, message)
        .and("Check the name with `getent hosts`, or give the IP address of its RDMA interface"))
}

fn interface_index(text: &str, scope: &str) -> Result<u32> {
    if let Ok(index) = scope.parse() {
        return Ok(index);
    }
    let all = interfaces::list().map_err(|e| Error::os("list the network interfaces", e))?;
    all.iter().find(|interface| interface.name == scope).map(|it| it.index).ok_or_else(|| {
        let fault = format!("this host has no network interface named {}", Quoted(scope));
        unusable(text, &fault).and("The scope names our own interface; `ip link` lists them")
    })
}

/// The error is the text's fault.
fn read(text: &str, given_port: Option<u16>) -> Result<(WrittenHost, u16), String> {
    if let Some(stray) = text.chars().find(|c| !c.is_ascii_graphic() || is_noise(*c)) {
        return Err(format!("it has '{}' in it. {FORM}", stray.escape_default()));
    }
    if let Some((scheme, _)) = text.split_once("://") {
        return Err(format!("it is a URL. Leave out {}", Quoted(&format!("{scheme}://"))));
    }
    if text.contains('/') {
        return Err("it has a prefix length or a path. Leave out what begins with '/'".into());
    }
    if text.contains(',') {
        return Err("it is a list. Give one address".into());
    }
    let (host, port) = split_port(text, given_port.is_none());
    let port = match (port, given_port) {
        (None, Some(port)) => port,
        (Some(port), None) => port
            .parse()
            .map_err(|_| format!("{} is no port number from 0 to 65535", Quoted(port)))?,
        (Some(_), Some(other)) => return Err(format!("it has a port, and {other} is given too")),
        (None, None) if host.parse::<u16>().is_ok() => {
            return Err(format!("it is only a port. Write HOST:{host}, or :{host} for a listener"));
        }
        (None, None) => return Err(format!("it has no port. {FORM}")),
    };
    Ok((read_host(host)?, port))
}

const FORM: &str = "Write it like 192.0.2.1:7471, [2001:db8::1]:7471 or storage1:7471";

fn split_port(text: &str, needs_port: bool) -> (&str, Option<&str>) {
    match text.rsplit_once(':') {
        Some((_, rest)) if rest.contains(']') => (text, None),
        // The colons of an IPv6 address are its own, until a bracket or its scope has ended it.
        Some((host, port)) if !host.contains(':') || host.contains([']', '%']) => {
            (host, Some(port))
        }
        // As std reads it, and as netstat writes it: `:::7471`.
        Some((host, port)) if needs_port && host.parse::<Ipv6Addr>().is_ok() => (host, Some(port)),
        _ => (text, None),
    }
}

fn read_host(host: &str) -> Result<WrittenHost, String> {
    fn unbracketed(text: &str) -> &str {
        text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text)
    }
    // `ss` writes the scope after the brackets.
    let (host, scope) = match unbracketed(host).split_once('%') {
        Some((host, scope)) => (unbracketed(host), Some(scope)),
        None => (unbracketed(host), None),
    };
    let is_dotted = host.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
    Ok(match (host.parse(), scope) {
        (Ok(IpAddr::V6(ip)), Some(scope)) => WrittenHost::Scoped(ip, scope.into()),
        (_, Some(_)) => return Err("only an IPv6 address can have a scope after '%'".into()),
        (Ok(ip), None) => WrittenHost::Ip(ip),
        _ if host.is_empty() || host == "*" => WrittenHost::Any,
        _ if host == "0" => WrittenHost::Ip(Ipv4Addr::UNSPECIFIED.into()),
        _ if host == "127.1" => WrittenHost::Ip(Ipv4Addr::LOCALHOST.into()),
        // The resolver would read 192.0.2.010 as 192.0.2.8, and 192.0.2 as 192.0.0.2.
        _ if is_dotted => {
            return Err("an IPv4 address has four numbers up to 255, without leading zeros".into());
        }
        _ if host.contains([':', '[', ']', '@']) => {
            return Err(format!("{} is no IP address or host name. {FORM}", Quoted(host)));
        }
        _ => WrittenHost::Name(host.into()),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_read_as_people_and_tools_write_it() {
        for (text, expected) in [
            ("192.0.2.1:7471", "[192.0.2.1:7471]"),
            ("\u{feff}\"192.0.2.1:7471\"\r\n", "[192.0.2.1:7471]"),
            ("[192.0.2.1]:7471", "[192.0.2.1:7471]"),
            ("[2001:db8::1]:0", "[[2001:db8::1]:0]"),
            ("[fe80::1%7]:7471", "[[fe80::1%7]:7471]"),
            ("[fe80::1%lo]:7471", "[[fe80::1%1]:7471]"),
            ("[fe80::1]%lo:7471", "[[fe80::1%1]:7471]"),
            ("fe80::1%lo:7471", "[[fe80::1%1]:7471]"),
            (":7471", "[[::]:7471, 0.0.0.0:7471]"),
            ("*:7471", "[[::]:7471, 0.0.0.0:7471]"),
            ("0:7471", "[0.0.0.0:7471]"),
            ("127.1:7471", "[127.0.0.1:7471]"),
            (":::7471", "[[::]:7471]"),
            ("::ffff:192.0.2.1:7471", "[[::ffff:192.0.2.1]:7471]"),
            ("2001:db8::1:7471", "[[2001:db8::1]:7471]"),
        ] {
            assert_eq!(format!("{:?}", socket_addrs(text).unwrap()), expected, "{text:?}");
        }
        let whole = WrittenAddress::parse("2001:db8::1:7", Some(1)).unwrap();
        assert_eq!(whole.host, WrittenHost::Ip("2001:db8::1:7".parse().unwrap()));
        let name = WrittenAddress::parse(" node-7.example:1\n", None).unwrap();
        assert_eq!((name.host, name.port), (WrittenHost::Name("node-7.example".into()), 1));
    }

    #[test]
    fn a_refusal_shows_the_text_and_its_fault() {
        for (text, fault) in [
            ("", "no port"),
            ("storage1", "no port"),
            ("7471", "or :7471 for a listener"),
            ("[2001:db8::1]", "no port"),
            ("2001:db8::1", "[2001:db8::1]:7471"),
            ("2001:db8::1:74710", r#""74710" is no port number"#),
            ("192.0.2.1.7471", "no port"),
            ("192.0.2.1:", r#""" is no port number"#),
            ("192.0.2.1:74710", r#""74710" is no port number"#),
            ("192.0.2.1 7471", "has ' ' in it"),
            ("192.0.2.1\u{ff1a}7471", r"has '\u{ff1a}' in it"),
            ("rdma://192.0.2.1:7471", r#"Leave out "rdma://""#),
            ("192.0.2.1/24:7471", "prefix length"),
            ("node1:7471,node2:7471", "a list"),
            ("192.0.2.010:7471", "leading zeros"),
            ("192.0.2:7471", "four numbers"),
            ("192.0.2.1%eth0:7471", "only an IPv6 address"),
            ("[2001:db8:::1]:7471", "is no IP address"),
            ("2001:db8::1]:7471", "is no IP address"),
            ("root@node1:7471", "is no IP address or host name"),
        ] {
            let error = WrittenAddress::parse(text, None).unwrap_err().to_string();
            assert!(error.contains(&Quoted(text).to_string()) && error.contains(fault), "{error}");
        }
        let error = socket_addrs("[fe80::1%no-such]:1").unwrap_err().to_string();
        assert!(error.contains(r#"no network interface named "no-such""#), "{error}");
    }

    #[cfg(feature = "tokio")]
    #[tokio::test]
    async fn every_type_of_text_that_tokio_takes_is_read_in_that_way() {
        async fn first(host: impl tokio::net::ToSocketAddrs) -> String {
            let found = lookup_host(host, std::time::Duration::MAX).await;
            found.map_or_else(|error| error.to_string(), |all| all[0].to_string())
        }
        const EXPECTED: &str = "[fe80::1%1]:7";
        let whole = String::from("[fe80::1%lo]:7");
        let host = String::from("[fe80::1%lo]");
        assert_eq!(first(whole.as_str()).await, EXPECTED);
        assert_eq!(first(&whole.as_str()).await, EXPECTED);
        assert_eq!(first(&whole).await, EXPECTED);
        assert_eq!(first(&&whole).await, EXPECTED);
        assert_eq!(first(whole.clone()).await, EXPECTED);
        assert_eq!(first((host.as_str(), 7)).await, EXPECTED);
        assert_eq!(first(&(host.as_str(), 7)).await, EXPECTED);
        assert_eq!(first(&(host.clone(), 7)).await, EXPECTED);
        assert_eq!(first((host, 7)).await, EXPECTED);
        assert_eq!(first(EXPECTED.parse::<SocketAddr>().unwrap()).await, EXPECTED);
        assert!(first((whole, 8)).await.contains("it has a port, and 8 is given too"));
        assert!(first(&[][..] as &[SocketAddr]).await.contains("it has none"));
    }
}
