//! The calls that every adapter's config has, by the same names.

/// Defines the choices of a [`Recipe`](crate::Recipe) on an adapter's config, whose field `recipe` holds
/// that recipe. Call it in the config's `impl`, with the adapter's type of selector.
#[doc(hidden)]
#[macro_export]
macro_rules! recipe_methods {
    (@each $($(#[$doc:meta])* $name:ident($($argument:ident: $type:ty),*) => ($($value:expr),*);)*) => {
        $(
            $(#[$doc])*
            #[doc = concat!("\n\nSee [`cubestep::Recipe::", stringify!($name), "`].")]
            #[must_use]
            pub fn $name(mut self, $($argument: $type),*) -> Self {
                self.recipe = self.recipe.$name($($value),*);
                self
            }
        )*
    };
    ($selector:ty) => {
        $crate::recipe_methods! { @each
            /// Sets clipping, skipping, the loss scale and the precision.
            options(options: $crate::Options) => (options);
            /// Gives `rule` to the hidden matrices, apart from those of `output_layer`.
            muon(rule: $crate::Muon, output_layer: impl Into<$selector>) => (rule, output_layer.into());
            /// Gives `rule` to the tensors that `takes` picks, as the group `name`.
            group_by(name: &str, rule: impl Into<$crate::AnyRule>, takes: impl Into<$selector>)
                => (name, rule, takes.into());
            /// Sets the weight decay of the tensors that `takes` picks, whatever their rule.
            weight_decay(takes: impl Into<$selector>, decay: f64) => (takes.into(), decay);
            /// Turns the weight decay off for the tensors that `takes` picks.
            no_decay(takes: impl Into<$selector>) => (takes.into());
            /// Multiplies the rate of the tensors that `takes` picks by `factor`.
            scale_lr(takes: impl Into<$selector>, factor: f64) => (takes.into(), factor);
            /// Sets the precision of the tensors that `takes` picks.
            precision_by(takes: impl Into<$selector>, precision: $crate::Precision)
                => (takes.into(), precision);
            /// Keeps an average of the weights of the tensors that `takes` picks.
            average_by(takes: impl Into<$selector>, average: impl Into<$crate::Average>)
                => (takes.into(), average);
            /// Tells Muon that the tensors which `takes` picks are stacks of matrices.
            stacks(takes: impl Into<$selector>) => (takes.into());
            /// Tells Muon that the tensors which `takes` picks are the filters of a convolution.
            filters(takes: impl Into<$selector>) => (takes.into());
            /// Tells Muon that each matrix which `takes` picks is blocks with these numbers of outputs.
            blocks(takes: impl Into<$selector>, outputs: &[usize]) => (takes.into(), outputs);
            /// Keeps an average of all the weights.
            average_all(average: impl Into<$crate::Average>) => (average);
            /// Multiplies the rate of a named group by `factor`.
            lr_factor(group: &str, factor: f64) => (group, factor);
            /// Gives a named group its own precision, in place of that in the options.
            precision(group: &str, precision: $crate::Precision) => (group, precision);
            /// Keeps an average of the weights of a named group.
            average(group: &str, average: impl Into<$crate::Average>) => (group, average);
        }
    };
}
