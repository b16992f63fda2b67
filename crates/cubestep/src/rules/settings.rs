//! The macro behind every struct of settings.

/// Defines a struct of settings, with its defaults and a builder method for each field.
///
/// In serde, a missing key takes its default, so a new setting breaks no old file. An unknown key is an error.
///
/// Settings that own memory begin with `@with [] []`, and are neither `Copy` nor built in a `const`.
macro_rules! settings {
    (
        @with [$($copy:ident)?] [$($const:tt)?]
        $(#[$meta:meta])*
        pub struct $name:ident {
            $($(#[$doc:meta])* $field:ident: $type:ty = $default:expr,)*
        }
    ) => {
        $(#[$meta])*
        #[derive(Clone, $($copy,)? Debug, PartialEq, serde::Serialize, serde::Deserialize)]
        #[serde(default, deny_unknown_fields)]
        #[non_exhaustive]
        pub struct $name {
            $($(#[$doc])* pub $field: $type,)*
        }

        impl $name {
            /// The defaults.
            pub const fn new() -> Self {
                Self { $($field: $default,)* }
            }

            $crate::rules::settings!(@builders [$($const)?] $($(#[$doc])* $field: $type,)*);
        }

        impl Default for $name {
            fn default() -> Self {
                Self::new()
            }
        }
    };
    (@builders $const:tt $($(#[$doc:meta])* $field:ident: $type:ty,)*) => {
        $($crate::rules::settings!(@builder $const $(#[$doc])* $field: $type);)*
    };
    (@builder [$($const:tt)?] $(#[$doc:meta])* $field:ident: $type:ty) => {
        $(#[$doc])*
        #[must_use]
        pub $($const)? fn $field(mut self, $field: $type) -> Self {
            self.$field = $field;
            self
        }
    };
    ($($settings:tt)*) => {
        $crate::rules::settings!(@with [Copy] [const] $($settings)*);
    };
}
pub(crate) use settings;
