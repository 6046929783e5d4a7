gradwire_layer(gradwire_scheduler SOURCES pacer.cpp slice_order.cpp slice_queue.cpp window.cpp)
