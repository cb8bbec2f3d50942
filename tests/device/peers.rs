//! The library against rdma-core's own tools. The ports are 20500 to 20999.

#[cfg(feature = "cm")]
mod rdma_cm;
mod srq_pingpong;
#[cfg(feature = "cm")]
mod udaddy;
