//! How a kernel walks a tensor, and how it loads and stores the elements that it finds.

pub mod address;
pub mod lines;
pub mod master;
pub mod memory;
pub mod rows;
pub mod slots;
pub mod state;
pub mod table;
pub mod walk;
pub mod words;
