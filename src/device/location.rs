//! Where a device sits in the machine and how fast its links are, as sysfs says.

use std::path::Path;
use std::{fs, io};

use super::Device;
use crate::error::{Error, Result};

impl Device {
    /// The device's PCI address, such as `0000:3b:00.0`, or `None` for a software device.
    ///
    /// `/sys/bus/pci/devices/ADDRESS` links to its place in the PCI tree, which shows the switches
    /// that it shares with a GPU.
    ///
    /// # Errors
    /// If sysfs has the answer but cannot be read, as when no file descriptor is left.
    #[doc(alias("bdf", "bus_id"))]
    pub fn pci_address(&self) -> Result<Option<String>> {
        of_pci_function(&self.context().sysfs_dir(), "uevent", |text| {
            text.lines().find_map(|line| line.strip_prefix("PCI_SLOT_NAME=")).map(String::from)
        })
    }

    /// The NUMA node that the device is attached to. It is `None` for a software device, and
    /// where the firmware names no node, as in many virtual machines.
    ///
    /// ```
    /// // The devices on node 0, and those whose node is not known.
    /// for name in qpair::Device::names()? {
    ///     let device = qpair::Device::open_any_state(&name)?;
    ///     if device.numa_node()?.is_none_or(|node| node == 0) {
    ///         println!("{name}: {:?} Mb/s", device.port_speed_mbps(device.port())?);
    ///     }
    /// }
    /// # Ok::<(), qpair::Error>(())
    /// ```
    ///
    /// # Errors
    /// As [`pci_address`](Self::pci_address).
    pub fn numa_node(&self) -> Result<Option<u32>> {
        // The kernel writes -1 for "no node".
        of_pci_function(&self.context().sysfs_dir(), "numa_node", |text| text.trim().parse().ok())
    }

    /// A port's present speed in Mb/s over all its lanes: 100,000 for a link of 100 Gb/s. It is
    /// `None` where the kernel reports none.
    ///
    /// It is the driver's nominal figure, and means little on a port that is down or on soft-RoCE.
    ///
    /// # Errors
    /// If there is no such port, and as [`pci_address`](Self::pci_address).
    #[doc(alias("active_speed", "active_width", "rate", "bandwidth"))]
    pub fn port_speed_mbps(&self, port: u8) -> Result<Option<u32>> {
        self.check_port(port)?;
        // The speed in `ibv_port_attr` has 8 bits, and so ends at 100 Gb/s a lane.
        let rate = read(&self.context().sysfs_dir().join(format!("ports/{port}/rate")))?;
        Ok(rate.as_deref().and_then(megabits))
    }
}

/// Parses a file of the PCI function. A subfunction's device lies one directory below that.
fn of_pci_function<T>(
    device: &Path,
    file: &str,
    parse: impl Fn(&str) -> Option<T>,
) -> Result<Option<T>> {
    for function in ["device", "device/.."] {
        if let Some(value) = read(&device.join(function).join(file))?.as_deref().and_then(&parse) {
            return Ok(Some(value));
        }
    }
    Ok(None)
}

fn read(file: &Path) -> Result<Option<String>> {
    match fs::read_to_string(file) {
        Ok(text) => Ok(Some(text)),
        // The kernel answers EINVAL for the rate of a port with no valid width.
        Err(e) if matches!(e.kind(), io::ErrorKind::NotFound | io::ErrorKind::InvalidInput) => {
            Ok(None)
        }
        Err(e) => Err(Error::os(format_args!("read {}", file.display()), e.into())),
    }
}

/// Takes the kernel's "2.5 Gb/sec (1X SDR)".
fn megabits(rate: &str) -> Option<u32> {
    let gigabits: f64 = rate.split_once(" Gb/sec")?.0.parse().ok()?;
    Some((gigabits * 1000.0).round() as u32).filter(|&speed| speed > 0)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn rates_are_read_as_the_kernel_writes_them() {
        assert_eq!(megabits("2.5 Gb/sec (1X SDR)\n"), Some(2_500));
        assert_eq!(megabits("800 Gb/sec (4X XDR)\n"), Some(800_000));
        assert_eq!([megabits("0 Gb/sec (4X)\n"), megabits("")], [None; 2]);
    }

    #[test]
    fn a_subfunction_has_the_node_of_its_pci_function() {
        let root = std::env::temp_dir().join(format!("qpair-sysfs-{}", std::process::id()));
        let function = root.join("0000:03:00.0");
        let device = root.join("mlx5_2");
        fs::create_dir_all(function.join("mlx5_core.sf.2")).unwrap();
        fs::create_dir_all(&device).unwrap();
        fs::write(function.join("numa_node"), "3\n").unwrap();
        let node = || of_pci_function(&device, "numa_node", |text| text.trim().parse().ok());
        assert_eq!(node().unwrap(), None);
        symlink(function.join("mlx5_core.sf.2"), device.join("device")).unwrap();
        assert_eq!(node().unwrap(), Some(3));
        fs::remove_dir_all(root).unwrap();
    }
}
